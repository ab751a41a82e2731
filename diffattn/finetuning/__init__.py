"""Objectives, training, recipes and Accelerate presets."""

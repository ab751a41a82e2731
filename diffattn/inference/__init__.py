"""Runs a loaded model on many sequences, in batches that change no result but for rounding."""

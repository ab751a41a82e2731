"""What a Hub repo needs besides weights: remote code and a model card."""

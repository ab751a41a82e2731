"""The page of attention maps."""

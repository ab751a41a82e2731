"""Opens a model, an adapter or a training checkpoint, and streams, merges, loads and writes its tensors."""

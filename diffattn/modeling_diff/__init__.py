"""The architecture.

These files are copied into every model folder, so they import only torch, transformers and its huggingface_hub.
"""

"""Observes and changes the attention maps of a loaded model, and writes them as a page."""

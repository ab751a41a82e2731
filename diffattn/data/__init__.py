"""Users' files as examples."""

"""Puts what was trained into the weights of the model that it was trained on, a part at a time."""

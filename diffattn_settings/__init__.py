"""Every setting, declared once. The Python functions, the flags, the recipe files and the reference follow from here.

This is a package of its own so that the command line can read it without importing torch.
"""

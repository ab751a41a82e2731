"""The architecture.

These files are copied into every model folder, where they can never be patched. So they hold only what loading
and running need, and import only torch and transformers.
"""

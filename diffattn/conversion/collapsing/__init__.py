"""Replaces differential layers by plain ones that compute nearly the same."""

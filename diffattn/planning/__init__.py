"""Resolves the arguments of a command into its plan. Every default is decided here, and nothing is trained."""

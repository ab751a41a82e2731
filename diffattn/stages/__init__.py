"""The stages of a retrofit. Each one plans, which checks its input and writes no result, and then runs."""

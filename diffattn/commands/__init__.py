"""The four commands that keep a run. Each resolves its plan, does the steps of that, and returns the result."""

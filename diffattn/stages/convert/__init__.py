"""Into differential form, and out again."""

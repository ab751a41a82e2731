"""Into differential form and out again: `convert`, `export`, `collapse` and `inspect`."""

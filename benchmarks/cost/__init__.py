"""Time and memory of each variant over its source's. See docs/cost.md."""

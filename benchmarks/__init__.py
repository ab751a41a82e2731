"""Benchmarks and studies. They are not part of the package."""

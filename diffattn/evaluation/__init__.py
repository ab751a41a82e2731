"""The paper's measurements, side by side on any causal models, and the report."""

"""Compare a model's samples with real data, and report the figures."""

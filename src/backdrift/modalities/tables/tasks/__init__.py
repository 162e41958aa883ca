"""Sample, fill and write tables."""

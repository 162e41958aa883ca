"""Decide each column's type, format and missing-value markers from its cells."""

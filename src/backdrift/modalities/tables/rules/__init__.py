"""Discover, parse and enforce the rules that every row of a table satisfies."""

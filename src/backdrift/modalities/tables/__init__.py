"""Rows of numbers, dates and categories. `modality.py` is the entry point.

Each of these imports only from those above it:

- `columns`: the column types that a run stores, with their formats and distributions.
- `inference`: decides each column's type from its cells.
- `privacy`: finds each row's subject, and removes the values that too few subjects hold.
- `rules`: discovers and enforces what every row satisfies.
- `codec.py`, `datasets.py`, `fitting.py`, `design.py`: from a file to tensors and a default model.
- `tasks`, `evaluation`: sampling, filling and writing; metrics and privacy checks.
"""

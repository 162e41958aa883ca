"""Rows at regular times, of one series or of many. `modality.py` is the entry point.

Each of these imports only from those above it:

- `times`: calendars, time zones and cycles.
- `datasets.py`, `reading.py`: from a table to a grid with one row for each step, and its windows.
- `columns.py`, `layout.py`: the type, the protection and the role of each column.
- `regressors.py`, `linear.py`, `linear_fitting.py`: the estimate whose errors the network models.
- `features.py`, `masks.py`, `profiles.py`, `codec.py`: the network's inputs, and what a run stores.
- `summary.py`, `fitting.py`, `anchors.py`, `training_windows.py`: from a source to those inputs.
- `residuals.py`, `objective.py`, `design.py`, `solver.py`, `predictor.py`: the model and its draws.
- `tasks`: forecasting, filling, scoring, sampling, writing and the backtest.
"""

"""The run format: component configs, run directories, migrations and atomic output."""

"""Run a process over batches: sampling, scoring and solver calibration."""

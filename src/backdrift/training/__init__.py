"""The training loop and the run folder. Neither knows what kind of data or process it has."""

"""The documented functions: `train`, `train_classifier`, `load` and `demo`."""

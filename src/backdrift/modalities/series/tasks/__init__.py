"""What users do with a model of series."""

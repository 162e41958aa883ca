"""Read and write arrays and torch datasets."""

"""File readers and writers, datasets, splits and the cache."""

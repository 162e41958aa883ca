"""Running text and sequences."""

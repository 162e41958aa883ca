"""Read, tokenize and write text and sequences."""

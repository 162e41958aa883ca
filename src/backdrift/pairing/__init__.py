"""Read conditions from their sources, and pair them with examples or with samples."""

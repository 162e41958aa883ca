"""The column types that a run stores, with their cell formats and distributions."""

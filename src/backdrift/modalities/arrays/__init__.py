"""Images, signals and vectors."""

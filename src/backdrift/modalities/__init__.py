"""The kinds of data, each in one package."""

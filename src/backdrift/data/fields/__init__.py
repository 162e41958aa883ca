"""The kinds of field that a condition may have, each with its encoding."""

"""Adapters for checkpoints in diffusers' and transformers' formats. They run no remote code."""

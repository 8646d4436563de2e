"""Architectures, model wrappers, checkpoints and model hashes."""

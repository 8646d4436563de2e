"""Stored, resumable jobs: the only layer that looks up or writes runs."""

"""Atomic files, content hashes, locks and the run store."""

"""Data sets: their identity, readers and preprocessing."""

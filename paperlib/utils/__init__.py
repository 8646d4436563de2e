"""Argument validation, parsing, statistics, random streams and progress output."""

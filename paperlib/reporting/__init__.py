"""Summaries, tables, plots and certification logs."""

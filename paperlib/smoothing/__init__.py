"""Randomized smoothing: noises, bounds, votes, certificates and training losses."""

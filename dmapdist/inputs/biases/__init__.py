"""Weights for several biased runs together."""

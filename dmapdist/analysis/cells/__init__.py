"""Pseudotime and what follows from it."""

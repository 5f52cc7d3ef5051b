"""Paths and URLs, scratch files, locks and the folder in which a run works."""

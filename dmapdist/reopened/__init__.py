"""A result as an operator again: what the analysis functions are built from."""

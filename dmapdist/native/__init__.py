"""Compiled arithmetic on one tile or chunk. No Dask and no I/O."""

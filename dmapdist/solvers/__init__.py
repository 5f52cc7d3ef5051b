"""Iterative solvers that see only an operator and blocks of vectors. No Dask."""

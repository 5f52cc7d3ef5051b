"""Cells by genes or markers, and other sparse matrices."""

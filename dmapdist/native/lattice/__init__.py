"""Sums of Gaussians on a sparse lattice."""

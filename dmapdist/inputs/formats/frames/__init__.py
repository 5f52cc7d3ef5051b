"""Molecular trajectories, and features of their frames that ignore where the molecule is and how it is turned."""

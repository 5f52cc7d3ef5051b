"""Coordinates, clusters, new points and holes."""

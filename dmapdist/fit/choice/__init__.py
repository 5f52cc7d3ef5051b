"""The kernel, the width and the method for data and settings."""

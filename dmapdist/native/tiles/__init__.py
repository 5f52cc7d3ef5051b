"""The Gaussian between tiles of nearby points."""

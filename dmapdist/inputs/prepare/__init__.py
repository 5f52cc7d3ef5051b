"""What is done to the features before a fit, and again to new points."""

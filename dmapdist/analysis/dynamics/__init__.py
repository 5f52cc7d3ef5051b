"""What the order of a time series adds: forecasts, timescales and patterns."""

"""From files and arrays to lazy points."""

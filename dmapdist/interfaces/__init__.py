"""Ways in from other tools, and ways to look at a result."""

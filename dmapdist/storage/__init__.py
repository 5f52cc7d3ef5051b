"""Reading points, scratch space, and the stored result."""

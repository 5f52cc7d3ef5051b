"""Tasks on threads or workers, and the arrays that they pass around. No mathematics."""

"""The solves of each method, and the loop that they share."""

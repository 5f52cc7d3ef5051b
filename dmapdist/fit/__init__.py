"""A fit from start to end: survey, plan, solve, audit, write."""

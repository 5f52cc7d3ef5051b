"""The Markov chain of a reopened result, and functions of it."""

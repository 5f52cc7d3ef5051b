"""What labelled fields have of their own: CF conventions, ensembles, and several variables."""

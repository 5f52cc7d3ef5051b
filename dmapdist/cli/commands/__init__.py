"""A module per command. Each has ``register``, and imports the numerical libraries only when it runs."""

"""How a forecast is made: a library of past states, predictors on it, and their validation."""

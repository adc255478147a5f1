"""Two ways to do the same mathematics on the same parameters and the same Adam state."""

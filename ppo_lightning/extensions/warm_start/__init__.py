"""Warm starts: transfers the weights of an earlier policy to a new run."""

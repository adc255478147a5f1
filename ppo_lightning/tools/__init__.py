"""`tune` and `compare`: many runs of the public module."""

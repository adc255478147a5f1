"""Each file is one operation, with its forward, its backward, its NumPy and its C."""

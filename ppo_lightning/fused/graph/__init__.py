"""A policy's networks as one graph of operations, which the kernels, NumPy and C all read."""

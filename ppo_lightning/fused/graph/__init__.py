"""Represents a policy's networks as a graph of operations, for the kernels and for the exports."""

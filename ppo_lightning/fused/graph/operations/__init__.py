"""The operations of a graph, each with its kernels and its code for the NumPy and C exports."""

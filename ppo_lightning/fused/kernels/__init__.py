"""The fused back end: Numba kernels that run a program of operations, and PPO around it."""

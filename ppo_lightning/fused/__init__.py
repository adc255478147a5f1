"""The fused engine, which acts and runs the PPO update in compiled Numba kernels on the CPU.

It does the same mathematics as the `torch` engine, on the same parameters and the same Adam state,
so a run can switch between the two.
"""

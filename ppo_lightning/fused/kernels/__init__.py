"""The fused engine's Numba kernels, which run the networks, PPO's loss and the Adam step."""

"""Lagrangian PPO, which keeps the mean of each cost under its limit."""

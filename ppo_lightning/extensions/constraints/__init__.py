"""Lagrangian PPO, which keeps the mean episode cost of each constraint under its threshold."""

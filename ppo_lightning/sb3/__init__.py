"""Models and settings from Stable-Baselines3 and its RL Zoo."""

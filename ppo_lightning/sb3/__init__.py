"""Imports trained models from Stable-Baselines3, and settings from its RL Zoo."""

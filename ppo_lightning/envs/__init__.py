"""Gymnasium values to and from flat arrays, and one step contract for every environment."""

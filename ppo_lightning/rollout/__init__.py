"""Collects rollouts, stores them, shares them between processes, and evaluates policies."""

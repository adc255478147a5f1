"""Plots of finished or running training runs, drawn from the metrics in their folders."""

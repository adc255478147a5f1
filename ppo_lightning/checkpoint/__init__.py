"""Reads, writes, checks and migrates checkpoints."""

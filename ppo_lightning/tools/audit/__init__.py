"""Audits a trained policy: scores it under stress, and reports what would hurt in deployment."""

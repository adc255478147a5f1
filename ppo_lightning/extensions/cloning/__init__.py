"""Behaviour cloning from demonstrations, before the first rollout."""

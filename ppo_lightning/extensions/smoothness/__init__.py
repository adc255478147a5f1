"""Keeps the actions of a continuous policy smooth, within `update.max_action_rate`."""

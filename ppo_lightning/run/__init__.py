"""The run that a `PPOModule` holds: its planning, its state in memory, and its evaluation."""

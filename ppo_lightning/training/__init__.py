"""The part that knows Lightning: the run, its checkpoints, its logs and its progress."""

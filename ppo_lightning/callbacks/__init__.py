"""The callbacks and helpers that run PPO in a Lightning Trainer. Start with `attach.py`."""

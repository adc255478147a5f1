"""Tools built on the public `PPOModule`: `check`, `tune`, `compare` and `plot`."""

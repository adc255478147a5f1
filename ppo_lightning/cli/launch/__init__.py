"""Builds a `PPOModule` and a Lightning Trainer from config files and command-line flags."""

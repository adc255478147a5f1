"""From configs and flags to a module and a Trainer."""

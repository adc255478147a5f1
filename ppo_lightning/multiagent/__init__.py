"""Support for PettingZoo's multi-agent environments, whose agents act at once or in turns."""

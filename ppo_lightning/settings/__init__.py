"""The settings, their checks and their YAML."""

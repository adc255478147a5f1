"""Defines the settings of `PPOModule`, validates their values, and reads them from YAML."""

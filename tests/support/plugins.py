"""Each Trainer searches every installed package for plugins, which is a sixth of a short fit."""

import functools

from lightning.fabric.utilities import registry


def search_only_once():
    registry.entry_points = functools.cache(registry.entry_points)

"""Hides a warning about Lightning's internals, which no user can act on."""

import warnings
from typing import Any

from lightning.pytorch import Callback


class WarningFilter(Callback):
    """Hides the `FutureWarning` about Lightning's use of `LeafSpec` while the Trainer runs.

    It removes its own filter afterwards. `catch_warnings` would also drop the filters that the user
    adds meanwhile.
    """

    _filter: Any = None

    def setup(self, *_: object, **__: object) -> None:
        warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)", FutureWarning)
        self._filter = warnings.filters[0]

    def teardown(self, *_: object, **__: object) -> None:
        filters: Any = warnings.filters
        if self._filter in filters:
            filters.remove(self._filter)

    on_exception = teardown

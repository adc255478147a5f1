"""Records the changes that a user makes to the training environments, for a resume to repeat."""

import contextlib
import pickle
import zlib
from collections.abc import Sequence
from typing import Any

from ppo_lightning.envs.stepping.attributes import NotPlainError, revived, stored
from ppo_lightning.envs.stepping.base import EnvRunner
from ppo_lightning.rollout.state import AttributeChange, RunState


class AttributeLog:
    """Sets attributes of the training environments, and records the changes for a resume.

    The record is kept in the `RunState`. In every method, `at` is the number of steps that each
    environment has taken.
    """

    def __init__(self, envs: EnvRunner, state: RunState, at: int) -> None:
        """Set on `envs` the environment attributes that the run had changed by step `at`."""
        self.envs, self._state = envs, state
        # A stop can fall between a change and the update that would have made it count.
        state.changes = [
            (when, name, [values[env % len(values)] for env in range(envs.n_envs)])
            for when, name, values in state.changes
            if when <= at
        ]
        for _, name, values in list(state.changes):
            try:
                revived(values)
            except NotPlainError:
                self._mark_lost(name)
        self._apply_latest()

    def _apply_latest(self) -> None:
        """Set each recorded attribute to its latest value in the environments."""
        for _, name, values in _latest_values(self._state.changes):
            self.envs.set_attr(name, revived(values))

    def forget_times(self) -> None:
        """Set each changed environment attribute to its latest value, and forget its history.

        This is for a resume that starts new episodes instead of replaying the unfinished ones.
        """
        self._state.changes = _latest_values(self._state.changes)
        self._apply_latest()

    def timed(self) -> list[AttributeChange]:
        """Return the changes made to the environments' attributes, as (step, name, values).

        A resume repeats each at its step while it replays the unfinished episodes.
        """
        return [(at, name, revived(values)) for at, name, values in self._state.changes]

    def checksum(self) -> int:
        """Return a checksum of the latest values that were set on the environments' attributes.

        It shows whether the processes of a distributed run have set different ones.
        """
        return zlib.crc32(repr(_latest_values(self._state.changes)).encode())

    def set_attr(self, name: str, values: Sequence[Any], at: int) -> None:
        """Set an attribute in each environment, and record it for a resume if it can be stored."""
        try:
            latest, first = stored(list(values)), None
        except NotPlainError:
            self.envs.set_attr(name, values)
            self._mark_lost(name)
            return
        if all(name != other for _, other, _ in self._state.changes):
            with contextlib.suppress(NotPlainError):
                first = stored(list(self.envs.call(name)))
        self.envs.set_attr(name, values)
        self._record(name, first, latest, at)

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], at: int) -> Any:
        """Call a method of each environment, and record the attributes that it changed.

        A method may act on the outside world, so a resume restores those and does not call it
        again.
        """
        before = self.envs.attributes()
        results = self.envs.call(name, *args, **kwargs)
        after = self.envs.attributes()
        for key in sorted(set.intersection(*map(set, before + after or [{}]))):
            first, latest = ([own[key] for own in side] for side in (before, after))
            if pickle.dumps(first) != pickle.dumps(latest):
                self._record(key, first, latest, at)
                self.envs.assigned[key] = revived(latest)
        self._state.called = sorted({*self._state.called, name})
        return results

    def _record(self, name: str, first: list[Any] | None, latest: list[Any], at: int) -> None:
        """Record that an environment attribute changed from `first` to `latest` at step `at`.

        Older changes that no resume needs are dropped.
        """
        state = self._state
        changes = list(state.changes)
        if first is not None and all(name != other for _, other, _ in changes):
            # An episode in progress may have begun under the environment's own value.
            changes.append((-1, name, first))
        changes.append((at, name, latest))
        # Before the oldest episode in progress began, only the latest value matters.
        starts = [
            collector_state["elapsed"] - int(max(collector_state.get("lengths", [0])))
            for collector_state in state.collector_states
        ]
        oldest = min(starts, default=0)
        state.changes = _latest_values([change for change in changes if change[0] < oldest])
        state.changes += [change for change in changes if change[0] >= oldest]
        state.lost = [other for other in state.lost if other != name]

    def _mark_lost(self, name: str) -> None:
        """Note that a checkpoint cannot store an environment attribute, and drop its history."""
        state = self._state
        state.changes = [change for change in state.changes if change[1] != name]
        state.lost = sorted({*state.lost, name})

    def gaps(self) -> list[str]:
        """Return warnings about changes to the environments that a resume could not restore."""
        state, gaps = self._state, []
        if state.lost:
            gaps.append(f"envs.set_attr gave {', '.join(state.lost)} a value that cannot be stored")
        if len({collector_state.get("changes") for collector_state in state.collector_states}) > 1:
            gaps.append(
                "the processes had set different attributes, and all get those of the first"
            )
        lines = [f"The resume is not exact: {gap}." for gap in gaps]
        if state.called:
            lines.append(
                f"The calls of {', '.join(state.called)} are not repeated. The plain attributes "
                "that they set are restored; if they changed more, the resume is not exact."
            )
        return lines


def _latest_values(changes: Sequence[AttributeChange]) -> list[AttributeChange]:
    """Reduce a history of changes to environment attributes to each one's latest value.

    Each is dated step -1, so that it applies before the first reset.
    """
    return list({name: (-1, name, values) for _, name, values in changes}.values())

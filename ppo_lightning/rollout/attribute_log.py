"""What a user does to the training environments, noted so that a resume can do it again."""

import contextlib
import pickle
import zlib
from collections.abc import Sequence
from typing import Any

from ppo_lightning.envs.stepping.attributes import NotPlainError, revived, stored
from ppo_lightning.envs.stepping.base import EnvRunner
from ppo_lightning.rollout.state import AttributeChange, RunState


class AttributeLog:
    """They are kept in `state`. `at` is the number of steps that each environment has taken."""

    def __init__(self, envs: EnvRunner, state: RunState, at: int) -> None:
        """It makes those that the run has made so far."""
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
                self._lose(name)
        self.make_latest()

    def make_latest(self) -> None:
        for _, name, values in _settled(self._state.changes):
            self.envs.set_attr(name, revived(values))

    def forget_times(self) -> None:
        """For new episodes, which begin under each attribute's latest value."""
        self._state.changes = _settled(self._state.changes)
        self.make_latest()

    def timed(self) -> list[AttributeChange]:
        return [(at, name, revived(values)) for at, name, values in self._state.changes]

    def checksum(self) -> int:
        """Of the latest values, by which processes can compare theirs."""
        return zlib.crc32(repr(_settled(self._state.changes)).encode())

    def set_attr(self, name: str, values: Sequence[Any], at: int) -> None:
        try:
            latest, first = stored(list(values)), None
        except NotPlainError:
            self.envs.set_attr(name, values)
            self._lose(name)
            return
        if all(name != other for _, other, _ in self._state.changes):
            with contextlib.suppress(NotPlainError):
                first = stored(list(self.envs.call(name)))
        self.envs.set_attr(name, values)
        self._note(name, first, latest, at)

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], at: int) -> Any:
        """A method may act on the world, so a resume repeats only what it did to attributes."""
        before = self.envs.attributes()
        results = self.envs.call(name, *args, **kwargs)
        after = self.envs.attributes()
        for key in sorted(set.intersection(*map(set, before + after or [{}]))):
            first, latest = ([own[key] for own in side] for side in (before, after))
            if pickle.dumps(first) != pickle.dumps(latest):
                self._note(key, first, latest, at)
                self.envs.assigned[key] = revived(latest)
        self._state.called = sorted({*self._state.called, name})
        return results

    def _note(self, name: str, first: list[Any] | None, latest: list[Any], at: int) -> None:
        state = self._state
        changes = list(state.changes)
        if first is not None and all(name != other for _, other, _ in changes):
            # An episode in progress may have begun under the environment's own value.
            changes.append((-1, name, first))
        changes.append((at, name, latest))
        # Before the oldest episode in progress began, only the latest value matters.
        starts = [
            mark["elapsed"] - int(max(mark.get("lengths", [0]))) for mark in state.collector_states
        ]
        oldest = min(starts, default=0)
        state.changes = _settled([change for change in changes if change[0] < oldest])
        state.changes += [change for change in changes if change[0] >= oldest]
        state.lost = [other for other in state.lost if other != name]

    def _lose(self, name: str) -> None:
        state = self._state
        state.changes = [change for change in state.changes if change[1] != name]
        state.lost = sorted({*state.lost, name})

    def gaps(self) -> list[str]:
        """What a resumed run must be told that it lacks."""
        state, gaps = self._state, []
        if state.lost:
            gaps.append(f"envs.set_attr gave {', '.join(state.lost)} a value that cannot be stored")
        if len({mark.get("changes") for mark in state.collector_states}) > 1:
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


def _settled(changes: Sequence[AttributeChange]) -> list[AttributeChange]:
    """Each attribute's latest value, as if it had been there from the start."""
    return list({name: (-1, name, values) for _, name, values in changes}.values())

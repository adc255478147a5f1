"""Defines the rollout buffer, through which a policy and its environments exchange data."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ppo_lightning.envs.spaces.arrays import Array, as_tensor, gather_in_place, like, zeros
from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.masks import find_empty_mask
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.values import Episode, InfoKeysSeen, read_numbers
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.memory_limit import require_memory

_MAX_FLAGS = 2**31


class UnusableValueError(Exception):
    """Raised when the policy meets an unusable input or action, such as NaN, in a rollout."""


class ActionChooser(NamedTuple):
    """The functions through which a policy chooses actions for one `RolloutBuffer`.

    `choose` writes one step's actions into the buffer. It takes a step index for all the
    environments, or an array with an index for each, where -1 skips that environment. Both forms
    give the same values. It returns False rather than act on an unusable input or write an unusable
    action.
    """

    choose: Callable[[Any], bool]
    # Whether each environment's values depend on the others', so that all must step together.
    in_step: bool = False
    # Given a range of environments, returns a factory with which a worker builds its own chooser.
    portable: Callable[[range], "Callable[[RolloutBuffer], ActionChooser]"] | None = None


class RolloutBuffer:
    """A buffer of the steps that a set of environments take in one rollout.

    Row `t * n_envs + i` is step `t` of environment `i`, and its next observation is `n_envs` rows
    later. The policy reads `observations`, `masks` and `first`, and writes `actions`,
    `env_actions`, `log_probs` and `states`. The environments read `env_actions` and write the rest.

    A simulator that works in tensors gives its `device`. If that is an accelerator, observations,
    masks, states and actions are tensors on it. Otherwise the attribute `device` is None, and they
    are NumPy arrays. Rewards and flags always are, since the host orders the trajectories by them.
    """

    def __init__(
        self,
        layout: SpaceLayout,
        n_envs: int,
        capacity: int,
        masked: bool,
        device: torch.device | None,
    ) -> None:
        self.layout, self.n_envs, self.capacity = layout, n_envs, capacity
        self._simulator_device, rows = device, capacity * n_envs
        self.device = device = None if device is None or device.type == "cpu" else device
        self.observations = self.allocate_observations(rows + n_envs)
        # If only the policy is on an accelerator, the copies of the images that it has acted on.
        self._uploaded: tuple[Array, ...] = ()
        # Whether the environments give masks. An action that picks from a set is masked anyway.
        self.has_own_masks, masked = masked, masked or bool(layout.pointers)
        if masked:
            _require_room_for_masks(rows, layout.actions.n_logits)
        # Without masks, this has no columns.
        self.masks = zeros((rows + n_envs, layout.actions.n_logits * masked), bool, device)
        self.masked = masked
        self.first = np.zeros(rows + n_envs, bool)
        self.first[:n_envs] = True
        # A copy beside the policy, because a simulator's flags reach the host only later.
        self.device_first = as_tensor(self.first.copy(), device) if device else None
        # The recurrent hidden state before each row. It is zeroed when read if the row is `first`.
        self.states: Array = zeros((rows + n_envs, 0), np.float32, device)

        self.actions = zeros((rows, layout.actions.width), np.float32, device)
        precision = np.float64 if device is None else layout.actions.dtype
        self.env_actions = zeros((rows, layout.actions.width), precision, device)
        self.log_probs = zeros((rows,), np.float32, device)
        self.rewards = np.zeros(rows)
        # Each step's info values for the layout's `step_keys`, or 0 where an info lacks one.
        self.infos, self.keys = np.zeros((rows, len(layout.step_keys))), InfoKeysSeen()
        self.terminated = np.zeros(rows, bool)
        self.truncated = np.zeros(rows, bool)
        # False where nothing happened: a reset step, or an idle environment.
        self.valid = np.ones(rows, bool)

        # An environment whose episode ends at step `closes_at` or later goes idle.
        self.closes_at = math.inf
        self.idle = np.zeros(n_envs, bool)
        self.length = 0
        self.elapsed = self.first_env = 0
        # The last row and statistics of each episode. One that a failure cut short has None.
        self.endings: list[tuple[int, Episode | None]] = []
        self._final_rows: list[int] = []
        self._finals: list[Observations] = []
        # True once a simulator has reset without giving the episode's final observation.
        self.lacks_finals = False

    def allocate_observations(self, rows: int) -> Observations:
        """Return zeroed storage for `rows` observations, of the same kind as the buffer's."""
        return self.layout.observations.allocate(rows, self._simulator_device)

    def rows(self, t: int) -> slice:
        """Return the rows that hold step `t` of all the environments."""
        return slice(t * self.n_envs, (t + 1) * self.n_envs)

    def rows_at(self, when: int | np.ndarray) -> tuple[Any, Any]:
        """Return each environment's buffer row at step `when`, and which environments act.

        `when` is one step index for all, or an array with one for each, where -1 skips that
        environment. A skipped environment gets another's row as a placeholder.
        """
        if isinstance(when, int):
            return self.rows(when), slice(None)
        rows, meant = when * self.n_envs + np.arange(self.n_envs), np.flatnonzero(when >= 0)
        return np.where(when >= 0, rows, rows[meant[0]]), meant

    def grid(self, array: Array) -> Array:
        """Return an array's rows for the steps taken so far, as [steps, environments, ...]."""
        return array[: self.length * self.n_envs].reshape(
            self.length, self.n_envs, *array.shape[1:]
        )

    def show_first(self, t: int, first: Array | None = None) -> None:
        """Tell a policy on an accelerator which environments start an episode at step `t`.

        By default, those are the ones that the buffer has marked as `first`.
        """
        if self.device_first is not None:
            first = self.first[self.rows(t)] if first is None else first
            self.device_first[self.rows(t)] = like(first, self.device_first)

    def upload_images(self, rows: Any, device: torch.device) -> tuple[Array, ...]:
        """Copy the images at `rows` to the policy's accelerator, and return the copies.

        They stay there for the update, so that no image crosses twice.
        """
        images = self.observations.images
        if not self._uploaded:
            self._uploaded = tuple(zeros(image.shape, image.dtype, device) for image in images)
        copies = tuple(as_tensor(image[rows], device) for image in images)
        for kept, copy in zip(self._uploaded, copies, strict=True):
            kept[rows if isinstance(rows, slice) else like(rows, kept)] = copy
        return copies

    def add_memory(self, size: int) -> None:
        """Allocate `states`, for a recurrent hidden state of `size` numbers in each row."""
        self.states = zeros((len(self.first), size), np.float32, self.device)

    def write_info(self, row: int, info: Mapping[str, Any]) -> None:
        """Store the numbers that the run tracks from each step's info, such as costs, in `row`."""
        numbers = read_numbers(info, self.layout.step_keys)
        self.keys.note(self.layout.step_keys, numbers)
        self.infos[row] = [numbers.get(key, 0.0) for key in self.layout.step_keys]

    def keep_final(self, rows: list[int], observations: Observations) -> None:
        """Store the final observations of episodes that ended at `rows`, which a reset replaces."""
        self._final_rows += rows
        self._finals.append(observations)

    def finals(self) -> tuple[np.ndarray, Observations]:
        """Return the rows at which episodes ended, and those episodes' final observations."""
        self._finals = [Observations.join(self._finals or [self.observations.take(slice(0))])]
        return np.array(self._final_rows, np.int64), self._finals[0]

    def retire(self, env: int, t: int) -> None:
        """Mark environment `env` as done collecting, and its rows from step `t` on as invalid."""
        self.idle[env] = True
        self.valid[t * self.n_envs + env :: self.n_envs] = False
        if self.masked:
            self.masks[t * self.n_envs + env :: self.n_envs] = True

    def cut(self, row: int) -> None:
        """Discard the step at `row`, in which the environment failed.

        The trajectory before it is cut off as it would be at the end of a rollout.
        """
        self.valid[row] = self.terminated[row] = self.truncated[row] = False
        self.rewards[row] = self.infos[row] = 0
        self.endings.append((row, None))

    def part(self, envs: range, count: int) -> "RolloutBuffer":
        """Return a new buffer in which the environments `envs` can collect `count` steps apart.

        It starts from their observations, masks and hidden states at this buffer's first step.
        """
        part = RolloutBuffer(self.layout, len(envs), count, self.has_own_masks, None)
        part.add_memory(self.states.shape[1])
        part.closes_at, part.elapsed = self.closes_at, self.elapsed
        part.first_env = self.first_env + envs.start
        ours, theirs = slice(envs.start, envs.stop), part.rows(0)
        part.observations.put(theirs, self.observations.take(ours))
        for name in ("masks", "first", "states"):
            getattr(part, name)[theirs] = getattr(self, name)[ours]
        for env in np.flatnonzero(self.idle[ours]):
            part.retire(int(env), 0)
        return part

    def absorb(self, part: "RolloutBuffer") -> None:
        """Copy in the steps that a subprocess collected in a buffer for its own environments."""
        envs = slice(part.first_env, part.first_env + part.n_envs)
        rows = np.arange(len(self.first)).reshape(-1, self.n_envs)[:, envs].ravel()
        self.observations.put(rows[: len(part.first)], part.observations)
        for name, array in vars(part).items():
            if isinstance(array, np.ndarray):
                getattr(self, name)[rows[: len(array)]] = array
        self.endings += [(int(rows[row]), report) for row, report in part.endings]
        self.keys.absorb(part.keys)
        final_rows, finals = part.finals()
        self.keep_final(rows[final_rows].tolist(), finals)
        self.length = max(self.length, part.length)

    def rewind(self) -> None:
        """Empty the buffer for more steps, which go on from the latest observations."""
        start, end = self.rows(0), self.rows(self.length)
        if len(self.observations.features) > self.n_envs:
            self.observations.put(start, self.observations.take(end))
        for array in (self.masks, self.first, self.states):
            array[start] = array[end]
        self.show_first(0)
        for flags in (self.first[self.n_envs :], self.terminated, self.truncated):
            flags.fill(False)
        self.rewards.fill(0)
        self.infos.fill(0)
        self.valid.fill(True)
        for env in np.flatnonzero(self.idle):
            self.retire(int(env), 0)
        self.endings, self._final_rows, self._finals = [], [], []
        self.elapsed += self.length
        self.length = 0

    def detach_observations(self, rows: np.ndarray) -> Observations:
        """Return the observations at `rows`, reusing the buffer's storage for images to save RAM.

        Until `reallocate` is called, the buffer holds only the latest observations.
        """
        features, images, sets = self.observations
        images, self._uploaded = self._uploaded or images, ()
        latest = self.length * self.n_envs + np.arange(self.n_envs)
        self.observations = self.observations.take(like(latest, features))
        images = tuple(gather_in_place(image, rows) for image in images)
        return Observations(features[like(rows, features)], images, tuple(s[rows] for s in sets))

    def reallocate(self) -> None:
        """Allocate new storage for observations, keeping the latest ones.

        It is needed after `detach_observations` has given the old storage away.
        """
        latest = self.observations.take(self.rows(0))
        # The spare rows are for the final observations that `detach_observations` adds.
        self.observations = self.allocate_observations(len(self.first) * 9 // 8)
        self.observations.put(self.rows(0), latest)

    def where(self, row: int) -> str:
        """Describe a row for an error message, as in "step 5 of environment 2".

        Steps count from 1, over the whole run. Negative rows stand for the first reset.
        """
        t, env = divmod(row, self.n_envs)
        step, env = self.elapsed + t + 1, self.first_env + env
        return f"step {step} of environment {env}" if step else f"the reset of environment {env}"

    def check(self) -> None:
        """Raise for the earliest reward, observation or action mask that would spoil training."""
        seen = slice((self.length + 1) * self.n_envs)
        arrivals = [self.layout.observations.find_fault(self.observations.take(seen))]
        if self.masked:
            arrivals.append(find_empty_mask(self.masks[seen], self.layout.actions))
        faults = [(row - self.n_envs, what) for row, what in filter(None, arrivals)]
        rows, finals = self.finals()
        if fault := self.layout.observations.find_fault(finals):
            faults.append((int(rows[fault[0]]), fault[1]))
        unusable = np.flatnonzero(~(np.abs(self.rewards) <= np.finfo(np.float32).max))
        faults += [(int(row), f"the reward is {self.rewards[row]}") for row in unusable[:1]]
        if faults:
            row, what = min(faults)
            raise PPOError(f"At {self.where(row)}, {what}.")


def _require_room_for_masks(rows: int, categories: int) -> None:
    """Raise if a rollout's action masks would be too large to store.

    This cannot be checked earlier, because only a reset shows whether there are masks.
    """
    masks = f"Masks of {categories:,} actions for {rows:,} steps"
    if rows * categories > _MAX_FLAGS:
        raise PPOError(f"{masks} pass the limit of {_MAX_FLAGS:,} flags. Lower n_envs or n_steps.")
    # The rollout has a copy, and checking them takes another.
    require_memory(3 * rows * categories, f"A rollout with {masks.lower()}")


def lockstep(steps: RolloutBuffer, acting: ActionChooser, count: int) -> Iterator[int]:
    """Choose actions for all the environments at once, and yield the step's index, `count` times.

    It stops early once all the environments are done collecting. The caller takes each step, and
    updates `steps.length`.
    """
    choose, may_go_idle = acting.choose, steps.closes_at < math.inf
    for t in range(count):
        if may_go_idle and steps.idle.all():
            return
        if not choose(t):
            raise UnusableValueError
        yield t

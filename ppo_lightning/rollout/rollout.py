"""Defines `Rollout`, the transitions that one PPO update learns from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.moments import Moments, varies
from ppo_lightning.envs.spaces.arrays import as_tensor, like
from ppo_lightning.envs.spaces.observations import ObservationLayout, Observations
from ppo_lightning.envs.stepping.buffer import RolloutBuffer
from ppo_lightning.envs.values import SUCCESS, to_numpy
from ppo_lightning.errors import PPOError
from ppo_lightning.rollout.episodes import RewardGrid


class Rollout(SimpleNamespace):
    """The transitions that were collected for one update, one trajectory after another.

    A trajectory never crosses the end of an episode. Steps that only reset an environment are left
    out.

    Attributes:
        rewards: [samples], in the environment's units.
        actions: [samples, columns]: the index of each category, then the continuous values as the
            policy drew them, before they were clipped and mapped to the bounds.
        log_probs: [samples], of `actions` under the policy that drew them.
        terminated: [samples], true where nothing can follow.
        truncated: [samples], true where a time limit cut the episode.
        last: [samples], true where a trajectory ends: for either reason, with the rollout, or
            because its environment failed.
        is_endless: whether `update.average_reward` is on, and no episode of the run has terminated.
        infos: [samples] for each key of `constraints` and `env_options.info_keys`, from the info
            of that step. It is 0 where the info lacks the key.
        gamma: the discount in force, which `update.fit_horizon` may have raised. With
            `env_options.duration_key`, it is for one unit of time.
        durations: [samples], the time that each step took, or None without that key.
        discounts: each step's discount: [samples] with `durations`, and otherwise just `gamma`.
        gae_lambda: GAE's lambda in force, which `update.fit_horizon` may have lowered.
        masks: [samples, categories], true where an action was allowed, or None.
        agents: [samples], each agent's index in `possible_agents`, or None with one agent.
        group: the name of the group of agents whose samples these are, or None with one agent.
        lengths: the length of each trajectory, as an array.
        observations: raw; `features` is [rows, columns], and `images` holds a tensor for each.
            The samples' rows come first, then those where a trajectory stopped unterminated.
            Features are float32, unless one varies too little for its size, and needs float64.
        successor: [samples], the row of `observations` that each sample led to, or 0 if it
            terminated. `inputs` and `next_inputs` are the easier way to both.
    """

    # Not a dataclass, since Lightning would copy one and round it to the training precision.
    observations: Observations
    states: Tensor | None
    successor: Tensor
    masks: Tensor | None
    actions: Tensor
    log_probs: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    last: Tensor
    infos: dict[str, Tensor]
    gamma: float
    gae_lambda: float
    durations: Tensor | None = None
    discounts: float | Tensor
    sparsity: float
    is_endless: bool = False
    # What is added to the advantages, in their standard deviations.
    advantage_shift: Tensor | None = None
    # [samples, 2]: with `update.time_aware`, the factors on the critic's output for a sample's
    # observation and for the next one.
    value_scales: Tensor | None = None
    # With `update.time_aware`, the share of a value that still counts past a time limit, as an
    # exploration bonus needs.
    share_past_limit: float = 0.0
    agents: Tensor | None = None
    group: str | None = None
    lengths: np.ndarray
    # The final observation of each sample that terminated. The critic has no use for these.
    terminals: Observations
    lacks_finals: bool = False
    # [samples], true where an episode terminated with a success. With several agents, it is None.
    succeeded: np.ndarray | None = None
    # Whether `update.absorbing_success` has raised the reward of a success.
    pays_successes: bool = False
    # Whether the samples were collected on an accelerator, and have never left it.
    is_from_device: bool = False
    reward_grid: RewardGrid
    # The number of samples that each process updates on.
    shares: tuple[int, ...]
    # Turns raw observations into the form that the networks get.
    present: Callable[[Observations], Any]
    layout: ObservationLayout

    @property
    def inputs(self) -> Any:
        """Each sample's observation as the networks get it, like `Minibatch.observations`."""
        return self.present(self.observations.take(slice(self.n_samples)))

    @property
    def next_inputs(self) -> Any:
        """The observation that followed each sample, like `inputs`, even at an episode's end."""
        return self.present(self.following(slice(None)))

    def following(self, rows: Any) -> Observations:
        """Return the raw observations that the samples in `rows` led to."""
        if self.lacks_finals:
            raise PPOError(
                "The observation that ended an episode is not known, since the simulator resets "
                "within the step. Have it give info['final_obs'] (in Isaac Lab, compute_final_obs)."
            )
        found = self.observations.take(self.successor[rows])
        if not len(self.terminals.features):
            return found
        # Choosing rows by a mask would wait for the device.
        ended = self.terminated[rows]
        finals = self.terminals.take((self.terminated.cumsum(0)[rows] - 1).clamp(min=0))
        return found.with_arrays(
            np.where(to_numpy(ended), final, other)
            if isinstance(final, np.ndarray)
            else torch.where(ended.view(-1, *[1] * (final.ndim - 1)), final, other)
            for final, other in zip(finals.arrays, found.arrays, strict=True)
        )

    def narrowed(self, moments: Moments | None) -> "Rollout":
        """Return the rollout with its vector observations in float32, if that is precise enough.

        Networks expect float32. The observations stay float64 if rounding would blur how they vary,
        going by their mean and variance in `moments`.
        """
        if moments is not None and self.observations.features.dtype == torch.float64:
            step = np.spacing(abs(moments.mean).astype(np.float32))
            finest = np.where(varies(moments, True), 1e-3 * np.sqrt(moments.variance), 1e-5)
            if len(columns := np.flatnonzero(step > finest)):
                suspects = self.observations.features[:, columns]
                if not torch.equal(suspects.float().double(), suspects):
                    return self
        observations, terminals = (
            one._replace(features=one.features.float())
            for one in (self.observations, self.terminals)
        )
        return self.replace(observations=observations, terminals=terminals)

    @property
    def n_samples(self) -> int:
        """The number of transitions."""
        return len(self.actions)

    def replace(self, **changes: Any) -> "Rollout":
        """Return a shallow copy of the rollout, with the given fields changed."""
        return Rollout(**{**vars(self), **changes})

    def to(self, device: torch.device, **_: Any) -> "Rollout":
        """Return the rollout with its tensors on `device`, in their present precision."""
        if torch.device(device).type == "mps" and self.observations.features.dtype == torch.float64:
            raise PPOError(
                "An observation varies too little for its size to be held in float32, and MPS has "
                "no float64. Subtract an offset in the environment, or use accelerator='cpu'."
            )
        moved = {
            name: value.to(device) for name, value in vars(self).items() if hasattr(value, "to")
        }
        return self.replace(**moved, infos={k: v.to(device) for k, v in self.infos.items()})

    @classmethod
    def of(
        cls,
        arrays: Mapping[str, Any],
        rows: np.ndarray,
        following: np.ndarray,
        last: np.ndarray,
        finals: Observations,
        observations_at: Callable[[np.ndarray], Observations],
        keys: Sequence[str],
        device: torch.device | None = None,
        **more: Any,
    ) -> "Rollout":
        """Build a rollout from `arrays` of steps, which are named as in `RolloutBuffer`.

        The transitions lead from `rows` to the `following` rows, one trajectory after another.
        `finals` has the observation that followed each one which is the `last` of its trajectory.
        """

        def column(name: str, rows: np.ndarray = rows) -> Tensor:
            return as_tensor(arrays[name][like(rows, arrays[name])], device)

        def finals_where(flags: np.ndarray) -> Observations:
            return finals.take(like(np.flatnonzero(flags[last]), finals.features))

        terminated = arrays["terminated"][rows]
        cut_short = last & ~terminated
        successor = np.where(last, 0, np.arange(1, len(rows) + 1))
        successor[cut_short] = len(rows) + np.arange(cut_short.sum())
        observed = np.concatenate([rows, following[cut_short]])
        observations = observations_at(observed)
        observations.put(slice(len(rows), None), finals_where(cut_short))
        states = column("states", observed) if arrays["states"].shape[1] else None
        if states is not None:
            states.index_fill_(0, like(np.flatnonzero(arrays["first"][rows]), states), 0)
        return cls(
            observations=observations.to(device),
            states=states,
            successor=as_tensor(successor, device),
            masks=column("masks") if arrays["masks"].shape[1] else None,
            rewards=as_tensor(arrays["rewards"][rows].astype(np.float32), device),
            infos=dict(
                zip(
                    keys,
                    as_tensor(arrays["infos"][rows].T.astype(np.float32, "C"), device),
                    strict=True,
                )
            ),
            last=as_tensor(last, device),
            lengths=np.diff(np.flatnonzero(last), prepend=-1),
            terminals=finals_where(terminated).to(device),
            **{name: column(name) for name in ("actions", "log_probs", "terminated", "truncated")},
            **more,
        )

    @classmethod
    def from_steps(cls, steps: RolloutBuffer, head_starts: np.ndarray | int = 0) -> "Rollout":
        """Build a rollout from a buffer. Each environment's valid steps form its trajectories.

        `head_starts` holds the steps by which each environment's episode was started late.
        """
        env, t = np.nonzero(steps.grid(steps.valid).T)
        rows = t * steps.n_envs + env
        following = rows + steps.n_envs
        # A step that is not valid follows the rollout's end, or a failure of the environment.
        is_valid = np.append(steps.grid(steps.valid), np.zeros(steps.n_envs, bool))
        last = steps.terminated[rows] | steps.truncated[rows] | ~is_valid[following]
        finals = steps.observations.take(like(following[last], steps.log_probs))
        # Where a reset has overwritten an episode's final observation, put the kept one back.
        place, (kept_rows, kept) = np.zeros(len(steps.valid), np.int64), steps.finals()
        place[rows[last]] = np.arange(len(finals.features))
        finals.put(like(place[kept_rows], steps.log_probs), kept)
        rewards, first, valid = (
            steps.grid(a).copy() for a in (steps.rewards, steps.first, steps.valid)
        )
        succeeded = np.zeros(len(steps.valid), bool)
        succeeded[[row for row, one in steps.endings if one and one.get(SUCCESS) == 1]] = True
        more = {
            "lacks_finals": steps.lacks_finals,
            "reward_grid": RewardGrid(rewards, first, valid, head_starts),
            "succeeded": (succeeded & steps.terminated)[rows],
            "is_from_device": steps.device is not None,
        }
        detach = steps.detach_observations
        return cls.of(
            vars(steps),
            rows,
            following,
            last,
            finals,
            detach,
            steps.layout.step_keys,
            steps.device,
            **more,
        )


class GroupRollouts(SimpleNamespace):
    """The batch of a run with several groups of agents: a `Rollout` for each, by its name."""

    groups: dict[str, Rollout]

    def to(self, device: torch.device, **_: Any) -> "GroupRollouts":
        return GroupRollouts(groups={name: one.to(device) for name, one in self.groups.items()})


def join(rollouts: Sequence[Rollout]) -> Rollout:
    """Concatenate the rollouts of several processes. They must hold NumPy arrays, and no image."""
    first = rollouts[0]
    # The samples' rows come first, and the others after them.
    kinds = [np.arange(len(r.observations.features)) >= r.n_samples for r in rollouts]
    order = np.argsort(np.concatenate(kinds), kind="stable")
    new_rows = np.split(np.argsort(order), np.cumsum([len(kind) for kind in kinds])[:-1])

    def cat(arrays: Iterable[Any]) -> Tensor:
        return torch.from_numpy(np.concatenate(list(arrays)))

    per_sample = {
        name: cat(getattr(rollout, name) for rollout in rollouts)
        for name, value in vars(first).items()
        if isinstance(value, np.ndarray) and value.shape[:1] == (first.n_samples,)
    }
    return first.replace(**per_sample).replace(
        observations=Observations.join([r.observations for r in rollouts]).take(order).to(None),
        successor=cat(rows[r.successor] for rows, r in zip(new_rows, rollouts, strict=True)),
        states=None if first.states is None else cat(r.states for r in rollouts)[order],
        infos={key: cat(r.infos[key] for r in rollouts) for key in first.infos},
        lengths=np.concatenate([rollout.lengths for rollout in rollouts]),
        terminals=Observations.join([r.terminals for r in rollouts]).to(None),
        shares=(sum(rollout.n_samples for rollout in rollouts),),
    )

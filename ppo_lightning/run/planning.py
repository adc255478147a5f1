"""Settles a run's spaces, agents and settings, before its module has any weights."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from ppo_lightning.algorithm.seeds import fresh_seed
from ppo_lightning.checkpoint.checks import POLICY_SETTINGS
from ppo_lightning.checkpoint.content import SWITCHES
from ppo_lightning.checkpoint.file import read_checkpoint
from ppo_lightning.checkpoint.policies import CUSTOM_PARTS
from ppo_lightning.envs.making.implied import IMPLIED_SETTINGS
from ppo_lightning.envs.making.recipe import env_identities
from ppo_lightning.envs.making.source import EnvSource, StoredEnv
from ppo_lightning.envs.spaces.layout import require_same
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.agents import lay_out
from ppo_lightning.rollout.footprint import check_footprint
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.state import RunState
from ppo_lightning.run.evaluator import PolicyEvaluator
from ppo_lightning.run.live import LiveRun
from ppo_lightning.settings.options import Settings
from ppo_lightning.update import preset
from ppo_lightning.update.durations import refuse_step_counts


def plan_run(env: Any, given: Settings) -> tuple[LiveRun, dict[str, Any] | None]:
    """Build a new run's in-memory state from an environment and the user's settings.

    Hyperparameters that the user left out are chosen by the `preset`. Returns the `LiveRun`, and
    the checkpoint that `init_from` names for a warm start, if any.
    """
    start = read_checkpoint(given.init_from) if given.init_from else None
    given = _with_architecture_of(start, given) if start else given
    state = RunState(fresh_seed() if given.seed is None else given.seed)
    state.given_switches = [name for name in SWITCHES if attrgetter(name)(given)]
    processes = ProcessGroup.launched()
    source = EnvSource(
        env, given, env_identities(1, state.seed, processes.rank, processes.count)[0]
    )
    check_footprint(given, given.n_envs or 1)
    spaces = source.spaces()
    probe = None if isinstance(env, StoredEnv) else source.probe()
    left_to_env = [name for name in IMPLIED_SETTINGS if not _is_decided(name, given)]
    implied = dict(probe.implied_settings) if probe else {}
    given = given.changed({name: implied[name] for name in left_to_env if name in implied})
    multi_agent, layouts = lay_out(spaces, given)
    if multi_agent:
        multi_agent.load_fixed_players(given, loads_now=not isinstance(env, StoredEnv))
    left_open = preset.left_open(given)
    is_pool = given.env_options.vectorization == "envpool"
    can_stagger = is_pool or not (multi_agent or source.is_batched)
    chosen = preset.choose(given, layouts, source.fixed_n_envs, can_stagger) if left_open else {}
    settings = given.changed(chosen)
    refuse_step_counts(settings)
    if settings.update.max_action_rate and not any(one.actions.n_gaussian for one in layouts):
        space = layouts[0].actions.space
        raise PPOError(f"update.max_action_rate is for continuous actions, and {space} has none.")
    run = LiveRun(settings, source, spaces, multi_agent, layouts, state, left_open, processes)
    if probe and probe.is_simulator:
        run.left_to_env = left_to_env
        if "network.actor_keys" in left_to_env and settings.network.actor_keys is None:
            run.unassigned_groups = probe.groups
    run.has_new_rate = given.was_given("learning_rate")
    if given.demonstrations is not None and left_open:
        from_scratch = given.changed({"demonstrations": None})
        from_scratch = from_scratch.changed(
            preset.choose(from_scratch, layouts, source.fixed_n_envs, can_stagger)
        )
        values = {name: attrgetter(name)(from_scratch) for name in left_open}
        run.choices_from_scratch = {
            name: value for name, value in values.items() if value != attrgetter(name)(settings)
        }
    if isinstance(env, StoredEnv):
        return run, start

    n_envs, longest = source.count(settings.n_envs), settings.env_options.episode_cutoff
    for layout in layouts:
        check_footprint(settings, n_envs * layout.movers, layout, source.time_limit or longest)
    if settings.evaluation.every or settings.evaluation.reuse_envs:
        check_evaluation(run)
    return run, start


def _is_decided(name: str, given: Settings) -> bool:
    """Return whether the user's settings decide `name`, so that no simulator may imply it."""
    if name.startswith("network."):
        return any(map(given.was_given, ("network.actor_keys", "network.critic_only_keys")))
    if name == "update.bootstrap" and (given.update.time_aware or given.update.fit_horizon):
        return True
    return given.was_given(name)


def check_evaluation(run: LiveRun) -> None:
    """Refuse `evaluation` settings under which an evaluation during training would fail."""
    settings, evaluation = run.settings, run.settings.evaluation
    if run.is_evaluation_checked:
        return
    if evaluation.every:
        # It shows whether this is one simulator, which is then reused.
        run.source.probe()
    if evaluation.reuse_envs:
        if evaluation.env is not None or evaluation.kwargs:
            raise PPOError(
                "evaluation.reuse_envs cannot be combined with evaluation.env or .kwargs."
            )
        if settings.env_options.vectorization == "envpool":
            raise PPOError("evaluation.reuse_envs needs resets with a seed, which EnvPool lacks.")
    elif (
        (evaluation.every and not run.reuses_envs)
        or evaluation.env is not None
        or evaluation.kwargs
    ):
        other = PolicyEvaluator(run).source(in_training=True)
        require_same(run.spaces, other.spaces(), "evaluation.env", settings.sets)
    run.is_evaluation_checked = True


def _with_architecture_of(start: Mapping[str, Any], given: Settings) -> Settings:
    """Return `given` with the policy's architecture filled in from the `init_from` checkpoint.

    Settings that the user gave are kept. Custom network classes are never imported from the
    checkpoint, so the user must give those again.
    """
    names = [name for name in POLICY_SETTINGS if not given.was_given(name)]
    names = [name for name in names if name not in ("agents.groups", "normalize.rewards")]
    stored = preset.stored_values(start["hyper_parameters"], names)
    for name, value in stored.items():
        if name.removeprefix("network.") in CUSTOM_PARTS and isinstance(value, Mapping):
            raise PPOError(f"{given.init_from} was trained with your own {name}. Give it again.")
    parts = start["hyper_parameters"]["network"]
    for name in CUSTOM_PARTS:
        if isinstance(parts[name], Mapping) != (
            not isinstance(getattr(given.network, name), str | None)
        ):
            raise PPOError(
                f"network.{name} cannot change: the checkpoint was trained with {parts[name]!r}."
            )
    return given.changed(stored)

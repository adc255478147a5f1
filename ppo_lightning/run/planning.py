"""All that is settled before a module has weights: its spaces, its agents and its settings."""

from typing import Any

from ppo_lightning.algorithm.seeds import fresh_seed
from ppo_lightning.envs.layout import require_same
from ppo_lightning.envs.making import makings
from ppo_lightning.envs.source import EnvSource, StoredEnv
from ppo_lightning.errors import PPOError
from ppo_lightning.files.checkpoint.file import read_checkpoint
from ppo_lightning.learning import preset
from ppo_lightning.policy.cast import lay_out
from ppo_lightning.rollout.footprint import check_footprint
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.state import SavedRun
from ppo_lightning.run.live import LiveRun
from ppo_lightning.settings.options import Settings


def plan_run(env: Any, given: Settings) -> tuple[LiveRun, dict[str, Any] | None]:
    """The run, whose settings have a preset's choices, and the checkpoint of any `init_from`."""
    state = SavedRun(fresh_seed() if given.seed is None else given.seed)
    processes = Processes.launched()
    source = EnvSource(env, given, makings(1, state.seed, processes.rank, processes.count)[0])
    check_footprint(given, given.n_envs or 1)
    spaces = source.spaces()
    implied = () if isinstance(env, StoredEnv) else source.probe().implied_settings
    given = given.changed({name: value for name, value in implied if not given.was_given(name)})
    roster, layouts = lay_out(spaces, given)
    start = read_checkpoint(given.init_from) if given.init_from else None
    left_open = preset.left_open(given)
    chosen = preset.choose(given, layouts, source.own_count, source.time_limit) if left_open else {}
    if start:
        # Its weights fit only its own networks.
        networks = [name for name in left_open if name in preset.OF_THE_WEIGHTS]
        chosen |= preset.stored_values(start["hyper_parameters"], networks)
    settings = given.changed(chosen)
    run = LiveRun(settings, source, spaces, roster, layouts, state, left_open, processes)
    if isinstance(env, StoredEnv):
        return run, start

    n_envs, longest = source.count(settings.n_envs), settings.env_options.episode_cutoff
    for layout in layouts:
        check_footprint(settings, n_envs * layout.movers, layout, source.time_limit or longest)
    evaluation = settings.evaluation
    if evaluation.reuse_envs:
        if evaluation.env is not None or evaluation.kwargs:
            raise PPOError("evaluation.reuse_envs leaves no place for evaluation.env or .kwargs.")
        if settings.env_options.vectorization == "envpool":
            raise PPOError("evaluation.reuse_envs needs resets with a seed, which EnvPool lacks.")
    elif evaluation.every:
        other = run.evaluation_source(in_training=True)
        require_same(run.spaces, other.spaces(), "evaluation.env", settings.sets)
    return run, start

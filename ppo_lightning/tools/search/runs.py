"""Trains and scores one config on one seed, as a job for a worker process."""

import math
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import wandb
from tqdm.auto import tqdm

from ppo_lightning.cli.launch.fitting import prepare_fit
from ppo_lightning.errors import DivergedError, PPOError
from ppo_lightning.extensions.constraints.evaluator import judged_costs
from ppo_lightning.module import PPOModule
from ppo_lightning.multiagent.self_play import look_like_rivals, self_play_state
from ppo_lightning.rollout.evaluation import Evaluation, excess_of
from ppo_lightning.run.evaluator import PolicyEvaluator
from ppo_lightning.tools.search.configs import RunConfig
from ppo_lightning.tools.search.scores import DIVERGED, RunScore
from ppo_lightning.tools.search.workers import JobPool

# A hand-written policy: a function from an observation to an action.
Rule = Callable[[Any], Any]
# Added to a run's seed. It is past every seed of a search or a comparison.
_UNSEEN_EPISODES = 1_000_000


def score_each(
    pool: JobPool, calls: Mapping[tuple[str, int], tuple[Any, ...]], title: str
) -> Iterator[tuple[tuple[str, int], RunScore | Exception]]:
    """Run scoring calls in worker processes, and yield each one's key and outcome as it ends.

    A key is (config name, seed), and a call is `(function, *arguments)`. An outcome is a score,
    which is NaN for a run that diverged, or the exception of a run that failed.
    """
    for (name, seed), call in calls.items():
        pool.submit((name, seed), f"Seed {seed} of {name}", *call)
    for run, outcome in tqdm(pool.outcomes(), title, len(calls), unit="run", disable=not calls):
        yield run, DIVERGED if isinstance(outcome, DivergedError) else outcome


def score_run(config: RunConfig, seed: int, folder: Path | None = None) -> RunScore:
    """Train the config with `seed`, and return the final policy's score.

    A run in `folder` is resumed. Without a folder, the run's files are discarded.
    """
    if folder is None:
        with tempfile.TemporaryDirectory() as temporary:
            return score_run(config, seed, Path(temporary))
    given = config.changed({"seed": seed}).given()
    given.add_flag("--trainer.enable_progress_bar", "false")
    options = Namespace(ckpt_path=None, seed_everything=False)
    folder.mkdir(parents=True, exist_ok=True)
    trainer, module = prepare_fit(options, given, folder)
    if trainer.world_size > 1:
        raise PPOError("Each run has one process here. Leave trainer.devices out, and raise jobs.")
    last = folder / "checkpoints" / "last.ckpt"
    try:
        trainer.fit(module, ckpt_path=last if last.exists() else None)
    finally:
        # Otherwise the worker's next run would log into the same W&B run.
        wandb.finish()
    if has_several_agents(module):
        return _score_multi_agent(module)
    return _score(module.evaluate(seed=_seed_of_episodes(module)), module)


def _seed_of_episodes(module: PPOModule) -> int | None:
    """Return the seed of the episodes that score a run, or None for the run's own.

    A run that evaluates as it trains may have used its own episodes to stop early or to enforce its
    constraints, so it is scored on others.
    """
    settings = module.settings
    if not (settings.evaluation.every or settings.constraints):
        return None
    return module.live_run.state.seed + _UNSEEN_EPISODES


def _score(found: Evaluation, module: PPOModule, are_rivals: bool = False) -> RunScore:
    """Turn an evaluation into a `RunScore`, with how far its costs exceed their thresholds."""
    against_random = found.against_random and _finite(found.against_random)
    # The run's last cost estimate rests on more episodes, and so sees rarer costs.
    thresholds, judged = module.settings.constraints, judged_costs(module)
    excess = excess_of(
        {key: max(c, judged.get(key, c)) for key, c in found.costs.items()}, thresholds
    )
    return RunScore(_finite(found.mean_return), against_random, are_rivals, excess)


def has_several_agents(module: PPOModule) -> bool:
    return module.live_run.multi_agent is not None


def _score_multi_agent(module: PPOModule) -> RunScore:
    """Score a multi-agent run both by its mean return and against a random player.

    Runs are ranked by the second if the agents compete, and that is decided later, from all the
    runs that are compared.
    """
    state = module.live_run.state
    own = self_play_state(state)
    # A run with an opponent pool treats its agents as rivals, whatever their returns say.
    in_self_play = [episode for episode in state.recent_episodes if "against_pool" not in episode]
    are_rivals = look_like_rivals(in_self_play) if own["pool"] else own["are_rivals"]
    # Only rivals are also evaluated against a random player. The run is not saved again.
    own["are_rivals"] = True
    return _score(module.evaluate(seed=_seed_of_episodes(module)), module, bool(are_rivals))


def score_rule(config: RunConfig, seed: int, rule: Rule) -> RunScore:
    """Score a function from observation to action on the same episodes as the config's run."""
    module = config.changed({"seed": seed}).build()
    if (other := _seed_of_episodes(module)) is not None:
        module.live_run.source.release()
        module = config.changed({"seed": other}).build()
    return _score(PolicyEvaluator(module.live_run).score_rule(rule), module)


def _finite(score: float | None) -> float:
    """Return `score`, or raise if it is missing or not finite."""
    if score is None or not math.isfinite(score):
        raise PPOError(f"The evaluation's return is {score}. Check the environment's rewards.")
    return score

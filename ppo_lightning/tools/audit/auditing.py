"""Implements `audit`, which tests whether a trained policy is fit to be deployed."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ppo_lightning.algorithm.seeds import RandomStream, generator, one_seed
from ppo_lightning.checkpoint.atomic import replacing
from ppo_lightning.envs.spaces.layout import OWN
from ppo_lightning.errors import PPOError
from ppo_lightning.module import PPOModule
from ppo_lightning.settings.rules import integer
from ppo_lightning.tools.audit.actions import ActionUsage, action_usage
from ppo_lightning.tools.audit.findings import FindingWriter
from ppo_lightning.tools.audit.importance import image_axes, input_importance
from ppo_lightning.tools.audit.page import render_page
from ppo_lightning.tools.audit.plan import check_page_path, plan_audit
from ppo_lightning.tools.audit.result import NOMINAL, Audit
from ppo_lightning.tools.audit.scoring import RowScorer


def audit(
    module: PPOModule,
    vary: Mapping[str, Iterable[Any]] | None = None,
    baselines: Mapping[str, Callable[[Any], Any]] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    n_episodes: int | None = None,
    seed: int | None = None,
) -> Audit:
    """Score a trained policy under stress, and report what would make it fail in deployment.

    The policy runs beside random actions and your baselines, under action delay and sensor noise,
    with each varied parameter, and in the evaluation environment. All of them run the same
    episodes, which are not those that chose `best.ckpt`. The module is not changed.

    Args:
        module: The trained or loaded policy.
        vary: For each keyword of the environment, the values to try, one at a time.
        baselines: Functions from an observation to an action, by name.
        out: An `.html` file to write the report to, with plots. It needs no other file.
        n_episodes: The episodes of each row. None takes from 20 to 1,000, for about 10,000 steps.
        seed: Chooses the episodes. None takes those of `ppo-lightning test`.
    """
    if not isinstance(module, PPOModule):
        raise PPOError(
            f"audit takes a PPOModule, not {module!r:.80}. Load a checkpoint with "
            "PPOModule.load_from_checkpoint."
        )
    if n_episodes is not None:
        n_episodes = integer(2, 1_000_000).apply("n_episodes", n_episodes)
    if out is not None:
        check_page_path(out)
    plan = plan_audit(module.live_run, vary, baselines)
    if seed is None:
        seed = plan.evaluators[NOMINAL].test_seed()
    else:
        seed = one_seed(integer(0).apply("seed", seed), RandomStream.TEST)
    scorer = RowScorer(plan, list(module.group_policies.values()), n_episodes, seed)
    scorer.score_all()

    importance, actions, images = {}, dict[str, ActionUsage](), {}
    for group, sampler in scorer.samplers.items():
        policy, rng = sampler.policy, generator(seed, RandomStream.AUDIT, 4)
        prefix = f"{list(module.group_policies)[group]}/" * (len(module.group_policies) > 1)
        for key, values in input_importance(policy, sampler.sequences(), rng).items():
            if name := _users_key(key, bool(policy.layout.root)):
                importance[prefix + name] = values
        for leaf in policy.layout.observations.images:
            images[prefix + _users_key(leaf.key, bool(policy.layout.root))] = image_axes(leaf)
        usage = action_usage(policy.layout.actions, sampler.episode_actions())
        actions |= {prefix + name: one for name, one in usage.items()}

    writer = FindingWriter(scorer.returns | scorer.references, plan, module.settings)
    result = Audit(
        scorer.returns,
        scorer.returns[NOMINAL].action_rate,
        importance,
        writer.findings(actions),
        actions,
        scorer.worst_episodes,
        scorer.references,
        list(writer.notes()),
        seed,
    )
    if out is not None:
        page = render_page(result, _title(module), module.settings.constraints, images)
        with replacing(out) as file:
            file.write(page.encode(errors="backslashreplace"))
    return result


def _users_key(key: str, has_agents: bool) -> str:
    """Return an observation key as the user knows it, or "" for an input that the library adds.

    The policy of several agents nests their own observation, beside the agent's index.
    """
    if not has_agents:
        return key
    root, _, own = key.partition(".")
    return (own or "observation") if root == OWN else ""


def _title(module: PPOModule) -> str:
    """Return the name of the module's environment, and how long the policy has trained."""
    env = module.live_run.source.env
    env = env.func if isinstance(env, partial) else env
    if not isinstance(env, str):
        env = getattr(env, "__name__", None) or type(getattr(env, "unwrapped", env)).__name__
    return f"{env}, after {module.env_steps:,} steps"

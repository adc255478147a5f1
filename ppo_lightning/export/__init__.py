"""Exports the deterministic policy as one file that maps a raw observation to a valid action."""

import warnings
from pathlib import Path

from ppo_lightning.checkpoint.atomic import replacing
from ppo_lightning.errors import PPOError
from ppo_lightning.export import checking, runners, traced
from ppo_lightning.export.origin import origin_of
from ppo_lightning.policy.agents import AgentPolicy
from ppo_lightning.run.live import LiveRun


def export(
    agent_policy: AgentPolicy, path: Path, probabilities: bool, unfamiliar: bool, run: LiveRun
) -> None:
    """Write the policy as an .onnx, .pt2, .py or .c file, according to the suffix of `path`.

    The content is first run, and must give the same actions as `predict`. If it cannot be run here,
    the file is written with a warning.
    """
    if probabilities and not (actions := agent_policy.policy.layout.actions).segments:
        raise PPOError(f"{actions.space} has no categories to give probabilities of.")
    if path.suffix == ".c" and agent_policy.policy.layout.observations.sets:
        raise PPOError("A .c file allocates nothing, so it cannot take sets. Use .py or .onnx.")
    for name, weight in agent_policy.policy.actor.named_parameters():
        if not weight.isfinite().all():
            raise PPOError(f"Cannot export a policy whose weights are not finite, as {name} is.")
    origin = origin_of(run)
    if path.suffix in (".onnx", ".pt2"):
        standalone = traced.StandalonePolicy(agent_policy, probabilities, unfamiliar)
        content, program, names = traced.content_of(standalone, path.suffix, origin)
        if path.suffix == ".pt2":
            runner = runners.of_pt2(content)
        else:
            runner = runners.of_onnx(content, names, program)
        runner = runners.without_flag(runner) if unfamiliar else runner
    elif path.suffix in (".py", ".c"):
        # Imported here, since tracing the graph imports Numba.
        from ppo_lightning.export import blueprint, c_file, numpy_file

        plan = blueprint.blueprint_of(agent_policy)
        if path.suffix == ".py":
            runner = runners.of_numpy(source := numpy_file.source_of(plan, origin))
        else:
            source = c_file.source_of(plan, agent_policy.agent, probabilities, origin)
            runner = runners.of_c(source, c_file.function_name(agent_policy.agent), plan)
        content = source.encode("ascii")
    else:
        raise PPOError(f"Cannot export to {path}: the name must end in .onnx, .pt2, .py or .c.")
    unchecked = checking.check(agent_policy, runner, path)
    with replacing(path) as file:
        file.write(content)
    if unchecked:
        warnings.warn(f"{path} was written but not run, because {unchecked}.", stacklevel=3)

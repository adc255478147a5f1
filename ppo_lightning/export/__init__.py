"""The deterministic policy as one file: raw observation in, valid action out."""

import warnings
from pathlib import Path

from ppo_lightning.checkpoint.atomic import replacing
from ppo_lightning.errors import PPOError
from ppo_lightning.export import checking, runners, traced
from ppo_lightning.policy.agents import AgentPolicy


def export(part: AgentPolicy, path: Path, probabilities: bool) -> None:
    """Write the file, once it has been run and has given the same actions as `predict`."""
    if probabilities and not (actions := part.policy.layout.actions).segments:
        raise PPOError(f"{actions.space} has no categories to give probabilities of.")
    if path.suffix == ".c" and part.policy.layout.observations.sets:
        raise PPOError("A .c file allocates nothing, so it cannot take sets. Use .py or .onnx.")
    for name, weight in part.policy.actor.named_parameters():
        if not weight.isfinite().all():
            raise PPOError(f"Cannot export a policy whose weights are not finite, as {name} is.")
    if path.suffix in (".onnx", ".pt2"):
        content, program, names = traced.content_of(part, path.suffix, probabilities)
        if path.suffix == ".pt2":
            runner = runners.of_pt2(content)
        else:
            runner = runners.of_onnx(content, names, program)
    elif path.suffix in (".py", ".c"):
        # Imported here, since the graph brings Numba with it.
        from ppo_lightning.export import blueprint, c_file, numpy_file

        plan = blueprint.blueprint_of(part)
        if path.suffix == ".py":
            runner = runners.of_numpy(source := numpy_file.source_of(plan))
        else:
            source = c_file.source_of(plan, part.agent, probabilities)
            runner = runners.of_c(source, c_file.function_name(part.agent), plan)
        content = source.encode("ascii")
    else:
        raise PPOError(f"Cannot export to {path}: the name must end in .onnx, .pt2, .py or .c.")
    unchecked = checking.check(part, runner, path)
    with replacing(path) as file:
        file.write(content)
    if unchecked:
        warnings.warn(f"{path} was written but not run, because {unchecked}.", stacklevel=3)

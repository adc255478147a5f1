"""The deterministic policy as one file: raw observation in, valid action out."""

from pathlib import Path

from ppo_lightning.errors import PPOError
from ppo_lightning.files.atomic import replacing
from ppo_lightning.files.export import traced
from ppo_lightning.policy.cast import Part


def export(part: Part, path: Path, probabilities: bool) -> None:
    if probabilities and not (actions := part.policy.layout.actions).segments:
        raise PPOError(f"{actions.space} has no categories to give probabilities of.")
    if path.suffix == ".c" and part.policy.layout.observations.sets:
        raise PPOError("A .c file allocates nothing, so it cannot take sets. Use .py or .onnx.")
    for name, weight in part.policy.actor.named_parameters():
        if not weight.isfinite().all():
            raise PPOError(f"Cannot export a policy whose weights are not finite, as {name} is.")
    if path.suffix in (".onnx", ".pt2"):
        content = traced.content_of(part, path.suffix, probabilities)
    elif path.suffix in (".py", ".c"):
        # Imported here, since the graph brings Numba with it.
        from ppo_lightning.files.export import blueprint, c_file, numpy_file

        plan, is_c = blueprint.blueprint_of(part), path.suffix == ".c"
        source = (
            c_file.source_of(plan, part.agent, probabilities)
            if is_c
            else numpy_file.source_of(plan)
        )
        content = source.encode("ascii")
    else:
        raise PPOError(f"Cannot export to {path}: the name must end in .onnx, .pt2, .py or .c.")
    with replacing(path) as file:
        file.write(content)

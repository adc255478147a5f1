"""The deterministic policy as one file: raw observation in, valid action out."""

from pathlib import Path

from ppo_lightning.errors import PPOError
from ppo_lightning.files.atomic import replacing
from ppo_lightning.files.export import c_file, numpy_file, traced
from ppo_lightning.files.export.blueprint import blueprint_of
from ppo_lightning.policy.cast import Part


def export(part: Part, path: Path) -> None:
    for name, weight in part.policy.actor.named_parameters():
        if not weight.isfinite().all():
            raise PPOError(f"Cannot export a policy whose weights are not finite, as {name} is.")
    if path.suffix in (".onnx", ".pt2"):
        content = traced.content_of(part, path.suffix)
    elif path.suffix == ".py":
        content = numpy_file.source_of(blueprint_of(part)).encode("ascii")
    elif path.suffix == ".c":
        content = c_file.source_of(blueprint_of(part), part.agent).encode("ascii")
    else:
        raise PPOError(f"Cannot export to {path}: the name must end in .onnx, .pt2, .py or .c.")
    with replacing(path) as file:
        file.write(content)

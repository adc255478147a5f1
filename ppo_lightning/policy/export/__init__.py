"""The deterministic policy as one file: raw observation in, valid action out."""

from pathlib import Path

from ppo_lightning.errors import PPOError
from ppo_lightning.policy.cast import Part
from ppo_lightning.policy.export import c_file, numpy_file, traced
from ppo_lightning.policy.export.blueprint import blueprint_of


def export(part: Part, path: Path) -> None:
    if path.suffix in (".onnx", ".pt2"):
        traced.export(part, path)
    elif path.suffix in (".py", ".c"):
        writer = numpy_file if path.suffix == ".py" else c_file
        source = writer.source_of(blueprint_of(part))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source, encoding="ascii")
    else:
        raise PPOError(f"Cannot export to {path}: the name must end in .onnx, .pt2, .py or .c.")

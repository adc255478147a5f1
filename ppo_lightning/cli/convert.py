"""The `ppo-lightning convert` command, which turns an RL Zoo entry into a config for `fit`."""

import sys
from argparse import Namespace
from pathlib import Path

import yaml

from ppo_lightning.checkpoint.atomic import replacing
from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.parser import Parser
from ppo_lightning.errors import PPOError
from ppo_lightning.sb3.zoo import convert
from ppo_lightning.settings.references import to_plain


def add_arguments(parser: Parser) -> None:
    """Add the options of `convert` to its parser."""
    parser.add_argument("file", help="The RL Zoo's ppo.yml, or a file in the same format.")
    parser.add_argument("--env", required=True, help="The environment id whose entry to convert.")
    parser.add_argument("--out", default="converted.yaml", help="The config to write.")


def run(options: Namespace, given: MergedConfig) -> None:
    """Write the converted config, and list what could not be converted in it and on stderr."""
    if given.model:
        raise PPOError("convert takes no model settings. Give them to fit, after the config.")
    (model, missing), out = convert(options.file, options.env), Path(options.out).expanduser()
    if out.exists() and out.samefile(Path(options.file).expanduser()):
        raise PPOError(f"--out would overwrite {options.file}. Give another name.")
    # A line break would end its comment, and YAML allows no control characters.
    printable = ("".join(c if c.isprintable() else " " for c in line) for line in missing)
    lines = [f"Not carried over: {line}" for line in printable]
    config = yaml.safe_dump({"model": to_plain(model)}, sort_keys=False)
    with replacing(out) as file:
        file.write(("".join(f"# {line}\n" for line in lines) + config).encode())
    for line in lines:
        print(line, file=sys.stderr)
    print(f"Wrote {out}")

"""The `ppo-lightning` command.

Each command has a file with `add_arguments` and `run`. Whatever needs PyTorch is imported within
`run`, so that help and the refusal of a config come at once.
"""

import contextlib
import gc
import importlib
import importlib.metadata
import logging
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from ppo_lightning.errors import PPOError
from ppo_lightning.launch.given import Given, read_command_line
from ppo_lightning.launch.parser import make_parser
from ppo_lightning.settings.references import ImportRefusedError

_COMMANDS = {
    "fit": "Train a policy, or with --ckpt_path resume a run.",
    "test": "Score a checkpoint's policy, with a confidence interval.",
    "record": "Write a video or a GIF of a checkpoint's policy.",
    "export": "Write a checkpoint's policy as one file that runs without ppo-lightning.",
    "plot": "Draw learning curves, with seeds grouped by their settings, or a run's diagnostics.",
    "tune": "Search for better settings than a config's, and write them as a config.",
    "compare": "Train several configs on the same seeds, and compare their scores.",
    "convert": "Write an entry of the RL Zoo's ppo.yml as a config for fit.",
}


def main(args: list[str] | None = None) -> None:
    args = sys.argv[1:] if args is None else args
    try:
        with _as_a_program():
            given = read_command_line(args or ["--help"], list(_COMMANDS))
            if given.rest[:1] != ["compare"]:
                given.check_settings()
            _run(given)
    except ImportRefusedError as error:
        command = shlex.join(["ppo-lightning", *args, "--allow_import", error.module])
        _fail(
            f"The checkpoint names {error.name!r}, and importing it would run its code. "
            f"If you trust it, run:\n  {command}"
        )
    except PPOError as error:
        _fail(str(error))
    except Exception as error:
        from lightning.fabric.utilities.exceptions import MisconfigurationException

        if isinstance(error, MisconfigurationException):
            _fail(str(error))
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            _fail(f"Out of memory. Lower n_envs, n_steps or the networks' sizes. {error}")
        raise


def _run(given: Given) -> None:
    version = importlib.metadata.version("ppo-lightning")
    parser = make_parser(
        "PPO for any Gymnasium environment.", prog="ppo-lightning", version=version
    )
    subcommands = parser.add_subcommands()
    for name, summary in _COMMANDS.items():
        subparser = make_parser(summary)
        if given.rest[:1] == [name]:
            command = importlib.import_module(f"{__name__}.{name}")
            command.add_arguments(subparser, given)
        subcommands.add_subcommand(name, subparser, help=summary)
    parsed = parser.parse_args(given.rest)
    with contextlib.ExitStack() as undo:
        # Each full collection would walk all of PyTorch's objects.
        if not gc.get_freeze_count():
            gc.freeze()
            undo.callback(gc.unfreeze)
        command.run(parsed[parsed.subcommand], given)


@contextlib.contextmanager
def _as_a_program() -> Iterator[None]:
    """All of it is undone afterwards, for those who call `main` from Python."""

    def is_no_advertisement(record: logging.LogRecord) -> bool:
        return "litlogger" not in record.getMessage()

    with contextlib.ExitStack() as undo:
        # As under `python -m`, a user's environments and networks may sit in the working folder.
        if (folder := str(Path.cwd())) not in sys.path:
            sys.path.append(folder)
            undo.callback(sys.path.remove, folder)
        log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
        log.addFilter(is_no_advertisement)
        undo.callback(log.removeFilter, is_no_advertisement)
        yield


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)

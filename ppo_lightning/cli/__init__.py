"""The `ppo-lightning` command line, which dispatches to one module for each command.

Each command's module has `add_arguments` and `run`. Whatever needs PyTorch is imported within
`run`, so that `--help` and errors in a config appear at once.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import logging
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from ppo_lightning.cli.launch.config import read_config
from ppo_lightning.cli.launch.parser import Parser
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.references import ImportRefusedError

_COMMANDS = {
    "fit": "Train a policy, or with --ckpt_path resume a run.",
    "check": "Run an environment with random actions, and report what would prevent learning.",
    "test": "Score a checkpoint's policy, with a confidence interval.",
    "audit": "Test a checkpoint's policy against baselines, delay, noise and other environments.",
    "play": "Show a checkpoint's policy in the environment's own window.",
    "record": "Write a video or a GIF of a checkpoint's policy.",
    "export": "Write a checkpoint's policy as one file that runs without ppo-lightning.",
    "plot": "Draw learning curves, with seeds grouped by their settings, or a run's diagnostics.",
    "tune": "Search for better settings than a config's, and write them as a config.",
    "compare": "Train several configs on the same seeds, and compare their scores.",
    "convert": "Write an entry of the RL Zoo's ppo.yml as a config for fit.",
}


def main(args: list[str] | None = None) -> None:
    """Run the command line with `args`, which default to those of the process.

    An error that the user can correct is printed without a traceback, and exits with status 2.
    """
    args = sys.argv[1:] if args is None else args
    try:
        with _as_a_program():
            _run(args)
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


def _choose_command(args: list[str]) -> tuple[str, list[str]]:
    """Return the name of the command to run, and the arguments for its own parser.

    `--config` may come before the command. If no command is typed, a config's section may name it.
    """
    parser = argparse.ArgumentParser(
        "ppo-lightning",
        description="PPO for any Gymnasium environment.",
        epilog="commands:" + "".join(f"\n  {name:9}{text}" for name, text in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version",
        action="version",
        version=f"%(prog)s {importlib.metadata.version('ppo-lightning')}",
    )
    parser.add_argument("-c", "--config", action="append", default=[], help="A YAML config file.")
    parser.add_argument("command", nargs="?", choices=_COMMANDS, metavar="command")
    parser.add_argument(
        "rest", nargs=argparse.REMAINDER, metavar="...", help="The command's arguments."
    )
    found = parser.parse_args(args or ["--help"])
    named = (key for source in found.config for key in read_config(source) if key in _COMMANDS)
    if not (name := found.command or next(named, None)):
        raise PPOError(f"Name a command: one of {', '.join(_COMMANDS)}.")
    return name, [*(f"--config={source}" for source in found.config), *found.rest]


def _run(args: list[str]) -> None:
    """Import the chosen command's module, parse its arguments and run it."""
    name, args = _choose_command(args)
    command = importlib.import_module(f"{__name__}.{name}")
    command.add_arguments(parser := Parser(name, _COMMANDS[name], list(_COMMANDS)))
    options = parser.read(args)
    # The configs of a comparison, and a checkpoint, may name a subclass with arguments of its own.
    if name != "compare" and not vars(options).get("ckpt_path"):
        parser.given.check_settings()
    command.run(options, parser.given)


@contextlib.contextmanager
def _as_a_program() -> Iterator[None]:
    """Make the working folder importable, and hide Lightning's advertisement for LitLogger.

    Both are undone on exit, for those who call `main` from Python.
    """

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
    """Print an error message to stderr, and exit with status 2."""
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)

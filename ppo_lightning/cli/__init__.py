"""The `ppo-lightning` command."""

import contextlib
import gc
import logging
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from lightning.fabric.utilities.exceptions import MisconfigurationException

from ppo_lightning.cli import export, fit, plot, record, test
from ppo_lightning.cli.given import read_command_line
from ppo_lightning.cli.modules import seeding
from ppo_lightning.cli.parser import Command, parse
from ppo_lightning.errors import PPOError
from ppo_lightning.references import ImportRefusedError

_COMMANDS: dict[str, Command] = {
    "fit": fit,
    "test": test,
    "record": record,
    "export": export,
    "plot": plot,
}


def main(args: list[str] | None = None) -> None:
    args = sys.argv[1:] if args is None else args
    try:
        with _as_a_program():
            given = read_command_line(args or ["--help"], list(_COMMANDS))
            name, options = parse(given, _COMMANDS)
            with seeding(options):
                _COMMANDS[name].run(options, given)
    except ImportRefusedError as error:
        command = shlex.join(["ppo-lightning", *args, "--allow_import", error.module])
        _fail(
            f"The checkpoint names {error.name!r}, and importing it would run its code. "
            f"If you trust it, run:\n  {command}"
        )
    except (PPOError, MisconfigurationException) as error:
        _fail(str(error))
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "can't allocate memory" not in str(error):
            raise
        _fail(f"Out of memory. Lower n_envs, n_steps or the networks' sizes. {error}")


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
        # Each full collection would walk all of PyTorch's objects.
        if not gc.get_freeze_count():
            gc.freeze()
            undo.callback(gc.unfreeze)
        log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
        log.addFilter(is_no_advertisement)
        undo.callback(log.removeFilter, is_no_advertisement)
        yield


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)

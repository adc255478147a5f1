"""Finds and loads the module that a command runs: `PPOModule`, or a subclass of it."""

import contextlib
import os
import pkgutil
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import seed_everything

from ppo_lightning.checkpoint.checks import is_policy_key
from ppo_lightning.checkpoint.file import file_in, read_checkpoint
from ppo_lightning.checkpoint.migrations import SECTION
from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.errors import PPOError
from ppo_lightning.module import PPOModule
from ppo_lightning.settings.references import UnusableReference, vet


def named_class(name: str | type | None) -> type[PPOModule]:
    """Return the subclass of `PPOModule` that `name` refers to, or `PPOModule` itself for None."""
    if name is None:
        return PPOModule
    try:
        cls = pkgutil.resolve_name(name) if isinstance(name, str) else name
    except (ImportError, AttributeError, ValueError) as error:
        raise PPOError(f"module: cannot import {name}: {error}.") from error
    if not (isinstance(cls, type) and issubclass(cls, PPOModule)):
        raise PPOError(f"module must name a subclass of PPOModule, as package.Class, not {name}.")
    return cls


def checkpoint_of(options: Namespace) -> dict[str, Any]:
    """Read the checkpoint that `--ckpt_path` names, respecting `--weights_only`."""
    return read_checkpoint(options.ckpt_path, options.weights_only)


def class_of_run(
    checkpoint: Mapping[str, Any], options: Namespace, given: MergedConfig
) -> type[PPOModule]:
    """Return the module class that the user names, or else the one that trained the checkpoint.

    A class that only the checkpoint names is checked against `--allow_import` before its import.
    """
    run = checkpoint[SECTION]["run"]
    if given.module or run["trained_by"] in ("", PPOModule.__name__):
        return named_class(given.module)
    if run["class_path"] is None:
        raise PPOError(
            f"{run['trained_by']} trained this run, and the command would go on without its "
            f"methods. Name it with --module package.{run['trained_by']}. Resume in Python: "
            f"trainer.fit({run['trained_by']}(...), ckpt_path=...)."
        )
    if isinstance(
        vetted := vet(run["class_path"], "module", options.allow_import), UnusableReference
    ):
        raise vetted.error
    return named_class(run["class_path"])


@contextlib.contextmanager
def loaded_module(options: Namespace, given: MergedConfig) -> Iterator[PPOModule]:
    """Yield the module loaded from `--ckpt_path`, for a command that does not train.

    `--seed_everything` applies within the context. Flags that would have no effect are refused.
    """
    if not options.ckpt_path:
        raise PPOError("Name a checkpoint: --ckpt_path FILE.")
    if given.trainer.flags:
        raise PPOError(f"{given.trainer.flags[0]} is for fit. This command has no Trainer.")
    if "n_episodes" in options and given.has_flag("evaluation.n_episodes"):
        raise PPOError("--model.evaluation.n_episodes is for evaluation. Here, give --n_episodes.")
    if (path := file_in(options.ckpt_path)) != options.ckpt_path:
        print(f"Using {path}.", file=sys.stderr)
    with seeding(options):
        yield _load(options, given)


def _load(options: Namespace, given: MergedConfig) -> PPOModule:
    """Load the module from its checkpoint, with the user's changes to its settings.

    If the subclass that trained it is unavailable and added no weights, `PPOModule` is used.
    """
    checkpoint = checkpoint_of(options)
    try:
        cls = class_of_run(checkpoint, options, given)
    except PPOError:
        # A subclass that only trained differently is not needed to run the policy.
        if given.module or not all(map(is_policy_key, checkpoint["state_dict"])):
            raise
        trained_by, cls = checkpoint[SECTION]["run"]["trained_by"], PPOModule
        print(f"Loading as PPOModule. For {trained_by}'s methods, add --module.", file=sys.stderr)
    arguments = given.inference_arguments(cls, checkpoint["hyper_parameters"])
    arguments |= {"weights_only": options.weights_only}
    seed = options.seed_everything
    is_new = seed is not False and seed != checkpoint["hyper_parameters"]["seed"]
    if is_new and arguments.get("seed") is None:
        # Otherwise the stored seed would choose the episodes.
        arguments["seed"] = seed
    return cls.load_from_checkpoint(
        options.ckpt_path, allow_import=options.allow_import, **arguments
    )


@contextlib.contextmanager
def seeding(options: Namespace) -> Iterator[None]:
    """Apply `--seed_everything`, and on exit restore the environment variables that it sets."""
    names = "PL_GLOBAL_SEED", "PL_SEED_WORKERS"
    before = {name: os.environ[name] for name in names if name in os.environ}
    if (seed := options.seed_everything) is not False:
        options.seed_everything = seed_everything(None if seed is True else seed, workers=True)
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)

"""The module that a command runs: `PPOModule`, or the subclass that it is given."""

import contextlib
import os
import pkgutil
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import seed_everything

from ppo_lightning.checkpoint.checks import is_a_policys
from ppo_lightning.checkpoint.file import file_in, read_checkpoint
from ppo_lightning.checkpoint.migrations import SECTION
from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.errors import PPOError
from ppo_lightning.module import PPOModule
from ppo_lightning.settings.references import UnusableReference, vet


def named_class(name: str | type | None) -> type[PPOModule]:
    if name is None:
        return PPOModule
    try:
        cls = pkgutil.resolve_name(name) if isinstance(name, str) else name
    except (ImportError, AttributeError, ValueError) as error:
        raise PPOError(f"module: cannot import {name}: {error}.") from error
    if not (isinstance(cls, type) and issubclass(cls, PPOModule)):
        raise PPOError(f"module must name a subclass of PPOModule, as package.Class, not {name}.")
    return cls


def trust_in(options: Namespace) -> dict[str, Any]:
    """As keywords, and only if it was given: `fit` of Lightning 2.5 does not take it."""
    return {"weights_only": False} if not options.weights_only else {}


def checkpoint_of(options: Namespace) -> dict[str, Any]:
    return read_checkpoint(options.ckpt_path, **trust_in(options))


def class_of_run(
    checkpoint: Mapping[str, Any], options: Namespace, given: MergedConfig
) -> type[PPOModule]:
    """The one that the user names, or else the one that trained the checkpoint."""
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
def loaded(options: Namespace, given: MergedConfig) -> Iterator[PPOModule]:
    """For a command that only plays the policy."""
    if not options.ckpt_path:
        raise PPOError("Name a checkpoint: --ckpt_path FILE.")
    if given.trainer.flags:
        raise PPOError(f"{given.trainer.flags[0]} is for fit. This command has no Trainer.")
    if "n_episodes" in options and given.has_flag("evaluation.n_episodes"):
        raise PPOError("--model.evaluation.n_episodes is for scores. Here, give --n_episodes.")
    if (path := file_in(options.ckpt_path)) != options.ckpt_path:
        print(f"Playing {path}.", file=sys.stderr)
    with seeding(options):
        yield _load(options, given)


def _load(options: Namespace, given: MergedConfig) -> PPOModule:
    checkpoint = checkpoint_of(options)
    try:
        cls = class_of_run(checkpoint, options, given)
    except PPOError:
        # A subclass that only trained differently is not needed to play.
        if given.module or not all(map(is_a_policys, checkpoint["state_dict"])):
            raise
        trained_by, cls = checkpoint[SECTION]["run"]["trained_by"], PPOModule
        print(f"Playing as PPOModule. For {trained_by}'s methods, add --module.", file=sys.stderr)
    arguments = given.arguments_to_play(cls, checkpoint["hyper_parameters"]) | trust_in(options)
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
    """`--seed_everything`, without the environment variables that it would leave behind."""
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

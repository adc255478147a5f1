"""What the text beside a model's pickled spaces tells of them. The weights tell the rest."""

import re

import numpy as np
from gymnasium.spaces import Box, MultiDiscrete

from ppo_lightning.envs.layout import Spaces
from ppo_lightning.envs.spaces import Leaf
from ppo_lightning.errors import PPOError
from ppo_lightning.importing.sb3_file import SB3Model, cannot_import


def require_same_spaces(model: SB3Model, spaces: Spaces) -> None:
    for name, space in zip(("observation", "action"), spaces, strict=True):
        stored = model.data[f"{name}_space"]
        kind = str(stored[":type:"]).rstrip("'>").rpartition(".")[2]
        if kind != type(space).__name__:
            raise PPOError(f"The model's {name} space is a {kind}, but that of env is {space}.")
        fields = ["nvec"] * isinstance(space, MultiDiscrete)
        fields += ["low", "high"] * (name == "action" and isinstance(space, Box))
        for field in fields:
            text, ours = str(stored.get(field, "...")), np.ravel(getattr(space, field))
            theirs = [float(x) for x in re.findall(r"-?(?:inf|\d[\d.]*(?:e[-+]\d+)?)", text)]
            # NumPy leaves out the middle of a long array.
            if "..." not in text and len(theirs) == len(ours) and not np.allclose(theirs, ours):
                raise PPOError(
                    f"The model's {name} space has the {field} {text}, but that of env is {space}. "
                    "Give the environment that it was trained in, with the same wrappers."
                )
    stored = model.data["observation_space"]
    is_picture = stored.get("dtype") == "uint8" and len(stored.get("_shape") or ()) == 3
    has_cnn = any(".cnn." in name for name in model.weights)
    if is_picture and stored.get("high_repr") == "255" and not has_cnn:
        raise cannot_import("it flattens an image into an MLP, and here an image gets a CNN")


def place_of_key(model: SB3Model, leaf: Leaf) -> int:
    """A number by which the leaves of a Dict sort into the model's order."""
    if not leaf.path:
        return 0
    text = str(model.data["observation_space"].get("spaces"))
    # Older versions print pairs, and newer ones a dict.
    if found := re.search(rf"{re.escape(repr(leaf.path[0]))}[:,] [A-Z]", text):
        return found.start()
    raise PPOError(f"The model does not observe {leaf.name}. It observes {text:.300}.")


def is_as_stored(model: SB3Model, leaf: Leaf) -> bool:
    """Whether the model has it in the same shape."""
    stored = model.data["observation_space"]
    if not leaf.path:
        return tuple(stored.get("_shape") or ()) == leaf.shape
    rest = str(stored.get("spaces"))[place_of_key(model, leaf) :]
    return rest[len(repr(leaf.path[0])) + 2 :].startswith(repr(leaf.space))

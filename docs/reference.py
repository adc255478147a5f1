"""For `make docs`: each setting of `options.py` becomes an argument in the reference."""

import dataclasses
import json

import griffe

from ppo_lightning.settings import options


def _explain(field):
    if group := field.metadata.get("group"):
        name = group.__name__
        return f"{group.__doc__.splitlines()[0]} A mapping, or [{name}][ppo_lightning.{name}]."
    default = {} if field.default is dataclasses.MISSING else field.default
    return f"{field.metadata['help']} The default is `{json.dumps(default)}`."


class SettingsAsArguments(griffe.Extension):
    def on_class(self, *, cls, **_):
        group = options.Settings if cls.name == "PPOModule" else getattr(options, cls.name, None)
        if not dataclasses.is_dataclass(group):
            return
        heading = "" if "Args:" in cls.docstring.value else "\n\nArgs:"
        lines = [f"\n    {field.name}: {_explain(field)}" for field in dataclasses.fields(group)]
        cls.docstring.value += heading + "".join(lines)

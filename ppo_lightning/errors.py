"""The errors whose message is all that a user needs."""


class PPOError(ValueError):
    """A bad setting, environment output or checkpoint. The command prints no traceback for it."""


class DivergedError(PPOError):
    """The settings have made training blow up."""


def missing_extra(purpose: str, extra: str) -> PPOError:
    return PPOError(
        f"{purpose} needs the '{extra}' extra. Install it from a clone of ppo-lightning with: "
        f'pip install ".[{extra}]"'
    )


def unknown_version(library: str, version: str, tested: str, lacks: object) -> PPOError:
    return PPOError(
        f"{library} {version} lacks a private name that ppo-lightning needs ({lacks}). Install a "
        f"version from {tested}, or upgrade ppo-lightning."
    )


def diverged(symptom: str) -> PPOError:
    return DivergedError(
        f"Training diverged: {symptom}. Lower learning_rate, or turn on max_grad_norm and the "
        "normalize settings."
    )


def no_attribute(name: str) -> PPOError:
    return PPOError(f"Neither the environment nor any of its wrappers has an attribute {name!r}.")


def same_environment(setting: str) -> PPOError:
    return PPOError(
        f"{setting} returns the same environment each time, or one that is in use. Let the "
        "factory make a new one, or pass the one instance itself."
    )


class SignalExit(SystemExit):
    """A stop that a signal asked for, unlike a `sys.exit` in an environment."""

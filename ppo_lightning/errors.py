"""The library's exceptions, and builders of the error messages that several modules raise."""


class PPOError(ValueError):
    """An error in a setting, an environment's output or a checkpoint, whose message says why.

    The command line prints the message without a traceback.
    """


class DivergedError(PPOError):
    """Training has diverged: an action, a loss or a weight is no longer finite."""


def missing_extra(purpose: str, extra: str) -> PPOError:
    """Return the error for a feature whose optional dependencies are not installed."""
    return PPOError(
        f"{purpose} needs the '{extra}' extra. Install it from a clone of ppo-lightning with: "
        f'pip install ".[{extra}]"'
    )


def unknown_version(library: str, version: str, tested: str, lacks: object) -> PPOError:
    """Return the error for a library version that lacks a private name which we rely on."""
    return PPOError(
        f"{library} {version} lacks a private name that ppo-lightning needs ({lacks}). Install a "
        f"version from {tested}, or upgrade ppo-lightning."
    )


def diverged(symptom: str) -> PPOError:
    """Return the error for diverged training, with the `symptom` and the settings to try."""
    return DivergedError(
        f"Training diverged: {symptom}. Lower learning_rate, or turn on max_grad_norm and the "
        "normalize settings."
    )


def no_attribute(name: str) -> PPOError:
    """Return the error for an attribute that no layer of a wrapped environment has."""
    return PPOError(f"Neither the environment nor any of its wrappers has an attribute {name!r}.")


def same_environment(setting: str) -> PPOError:
    """Return the error for a factory that returns an environment which is already in use."""
    return PPOError(
        f"{setting} returns the same environment each time, or one that is in use. Let the "
        "factory make a new one, or pass the one instance itself."
    )


class SignalExit(SystemExit):
    """The exit that a signal such as SIGTERM causes, as opposed to an environment's `sys.exit`."""

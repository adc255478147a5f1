"""YAML that would exhaust the stack, the memory or the user's patience is refused by its limit."""

import shlex
from pathlib import Path

import pytest

from ppo_lightning.settings.yaml_text import parse_value
from tests.support.command import CARTPOLE


def chain(first, later, count):
    anchors = [f"a{n}: &a{n} {later.replace('*', f'*a{n - 1}')}" for n in range(1, count)]
    return "{" + ", ".join([f"a0: &a0 {first}", *anchors]) + "}"


PAST = {
    "brackets": ("[" * 5000 + "]" * 5000, "32 levels"),
    "digits": ("9" * 5000, "100 digits"),
    "aliases": (chain("[1]", f"[{'*, ' * 9}]", 10), "20,000 values"),
    "merges": (chain("{k: 1}", f"{{<<: [{'*, ' * 9}]}}", 10), "20,000 values"),
    "recursion": ("&a [*a]", "32 levels"),
    "deep aliases": (chain("[1]", "[*]", 40), "32 levels"),
    "long aliases": (chain("x" * 1000, f"[{'*, ' * 9}]", 4), "500,000 characters"),
    "size": ("x" * 500_001, "500,000 characters"),
}


@pytest.mark.parametrize("kind", PAST)
def test_a_config_past_a_limit_is_refused(kind, refusal):
    text, limit = PAST[kind]
    Path("big.yaml").write_text(f"model: {{env_options: {{kwargs: {{x: {text} }}}}}}")
    assert f"big.yaml is past the limit of {limit}" in refusal(f"{CARTPOLE} --config big.yaml")


@pytest.mark.parametrize(
    "flags",
    [
        "--model.gamma {}",
        "--trainer.max_epochs {}",
        "--trainer.callbacks+={}",
        "--seed_everything {}",
        "--trainer big",
        "--trainer.logger big",
        "--trainer.callbacks [big.yaml]",
        "--config quoted.yaml",
    ],
)
@pytest.mark.parametrize("kind", ["digits", "recursion"])
def test_no_way_in_escapes_the_limits(kind, flags, refusal):
    text, limit = PAST[kind]
    for name in ("big", "big.yaml"):
        Path(name).write_text(text)
    Path("quoted.yaml").write_text(f"trainer: {{max_epochs: '{text}'}}")
    assert f"limit of {limit}" in refusal(f"{CARTPOLE} {flags.format(shlex.quote(text))}")


def test_other_endless_nesting_is_refused(refusal):
    Path("self.yaml").write_text("callbacks: [self.yaml]")
    for flags in ("--trainer self.yaml", f"--model.env_options.kwargs{'.a' * 5000} 1"):
        assert "limit of 32 levels" in refusal(f"{CARTPOLE} {flags}")


def test_a_value_that_does_not_suit_its_tag_is_named(refusal):
    Path("tagged.yaml").write_text("model: {n_steps: !!int many}")
    assert "tagged.yaml cannot be read as YAML" in refusal("fit --config tagged.yaml")


def test_what_is_within_the_limits_is_read():
    assert str(parse_value("[" * 32 + "]" * 32)) == "[" * 32 + "]" * 32
    assert parse_value("9" * 100) == 10**100 - 1
    assert parse_value("{a: &a {k: 1}, b: {<<: *a, j: 2}}")["b"] == {"k": 1, "j": 2}

"""An extension of the user's own, as CONTRIBUTING.md shows it."""

import re

import numpy as np
import pytest
import torch

from ppo_lightning import Extension, PPOError, PPOModule
from tests.support.running import ROOT, differences, fit, fit_and_save, small, weights


@pytest.fixture
def names():
    section = (ROOT / "CONTRIBUTING.md").read_text().split("## Adding an extension")[1]
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], found := {})
    return found


def test_its_state_survives_a_resume(names, engine):
    def module():
        return small(cls=names["RareActionPPO"], total_timesteps=384, engine=engine)

    whole = fit_and_save(first := module(), "whole")
    half = fit_and_save(module(), "parts", max_epochs=2)
    assert not differences(whole, fit_and_save(module(), "parts", ckpt_path=half))
    assert first.live_run.state.features["rare_actions"]["counts"].sum() == 384
    assert not weights(first).equal(weights(fit(small(total_timesteps=384, engine=engine))))


def test_two_of_one_name_are_refused(names):
    class Twice(names["RareActionPPO"]):
        def configure_extensions(self, context):
            return super().configure_extensions(context) * 2

    with pytest.raises(PPOError, match="Two extensions are named 'rare_actions'"):
        fit(small(cls=Twice))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"name": None}, "Give Faulty a name"),
        ({"bonus": lambda *_: torch.zeros(128, 1)}, r"Faulty.bonus.* \(128,\), not \(128, 1\)"),
        ({"bonus": lambda *_: torch.full([128], torch.nan)}, "Faulty.bonus.* returned nan"),
        ({"state_dict": lambda _: {"counts": np.zeros(2)}}, "Faulty.state_dict.* a ndarray"),
    ],
)
def test_a_fault_names_the_extension(members, message):
    class Module(PPOModule):
        def configure_extensions(self, context):
            return [type("Faulty", (Extension,), {"name": "faulty"} | members)()]

    with pytest.raises(PPOError, match=message):
        fit(small(cls=Module))

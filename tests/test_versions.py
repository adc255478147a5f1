"""The bounds are those that are tested, and a private name that has gone is survived or named."""

import configparser
import re

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from numba.core import cgutils
from packaging.version import Version

from ppo_lightning import PPOError
from tests.support.processes import in_new_process
from tests.support.running import ROOT, fit, small, weights


def test_each_lower_bound_is_the_version_of_the_oldest_set():
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    bounds = re.findall(r"^(\w+)(?:\[\w+\])?>=([\d.]+)", setup["options"]["install_requires"], re.M)
    oldest = dict(re.findall(r"^(\w+)==(.+)", (ROOT / "constraints-oldest.txt").read_text(), re.M))
    assert len(bounds) > 12
    assert [name for name, low in bounds if Version(low) != Version(oldest[name])] == []


@pytest.mark.parametrize(
    ("owner", "name", "message"),
    [
        (ModelCheckpoint, "_monitor_candidates", "Lightning .*_monitor_candidates.* 2.5 to"),
        (torch, "_foreach_norm", "PyTorch .*_foreach_norm.* 2.7 to"),
    ],
)
def test_a_private_name_that_has_gone_is_named_before_training(owner, name, message, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(PPOError, match=message):
        fit(small())


def train_without_a_part_of_numba():
    del cgutils.for_range
    with pytest.raises(PPOError, match="the kernels need Numba"):
        fit(small(engine="fused"))
    return weights(fit(small())).tolist()


def test_without_a_private_name_of_numba_the_torch_engine_serves():
    found = in_new_process(train_without_a_part_of_numba)
    assert found == weights(fit(small(engine="torch"))).tolist()

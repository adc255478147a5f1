"""Lightning's callbacks that watch a metric."""

import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from ppo_lightning import PPOError
from tests.support.running import fit_and_save, small


@pytest.mark.parametrize("callback", [EarlyStopping, ModelCheckpoint])
def test_the_lowest_return_is_not_taken_for_the_best(callback):
    module = small(evaluation={"every": 128})
    with pytest.raises(PPOError, match='lowest eval/mean_reward for the best. Give it mode="max"'):
        fit_and_save(module, ".", callback(monitor="eval/mean_reward"))
    assert module.env_steps == 0

"""Which axis of an image holds its channels."""

import runpy

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import Bandit
from tests.support.running import fit, save, small, weights


def grid(*shape):
    return Box(0, 1, shape, np.uint8)


class Spy(nn.Module):
    def forward(self, images):
        self.shown = images
        return images.flatten(1)[:, :1]


@pytest.mark.parametrize(
    ("shape", "frames", "channels", "axes"),
    [
        ((4, 4, 16), 1, None, "hwc"),
        ((8, 8, 111), 1, None, "hwc"),
        ((111, 8, 8), 1, None, "chw"),
        ((4, 4, 16), 2, None, "fhwc"),
        ((16, 4, 4), 2, None, "fchw"),
        ((21, 16, 3), 1, None, "hwc"),
        ((3, 21, 16), 1, None, "chw"),
        # The frames of one plane are its channels, whatever their number.
        ((4, 16), 4, None, "chw"),
        ((5, 4), 6, "last", "chw"),
        ((6, 7, 9), 1, "last", "hwc"),
        ((9, 6, 7), 1, "first", "chw"),
        ((4, 4, 16), 1, "first", "chw"),
    ],
)
def test_the_planes_are_the_channels(shape, frames, channels, axes):
    network = {"encoder": (spy := Spy())} | ({"channels": channels} if channels else {})
    settings = {"network": network, "env_options": {"frame_stack": frames}, "engine": "torch"}
    module = fit(small(lambda: Bandit(grid(*shape)), n_envs=1, total_timesteps=1, **settings))
    seen = np.random.default_rng(0).integers(2, size=(frames,) * (frames > 1) + shape)
    module.predict(seen)
    planes = np.einsum(f"{axes}->{'f' * ('f' in axes)}chw", seen)
    assert np.array_equal(spy.shown[0], planes.reshape(-1, *planes.shape[-2:]))


@pytest.mark.parametrize("shape", [(8, 8, 8), (6, 7, 3), (8, 3, 8), (9, 10, 14)])
def test_a_new_run_asks_where_the_shape_does_not_decide(shape):
    with pytest.raises(PPOError, match=r"observation\.board is an image .* network\.channels"):
        fit(small(lambda: Bandit(Dict(board=grid(*shape))), engine="torch"))


def test_the_setting_for_a_board_does_not_spoil_a_picture_beside_it():
    space = Dict(board=grid(6, 7, 3), camera=grid(3, 16, 16))
    with pytest.raises(PPOError, match=r"observation\.camera.* at the other end"):
        fit(small(lambda: Bandit(space), network={"channels": "last"}, engine="torch"))


@pytest.mark.parametrize(("shallow", "inputs"), [(False, [10, 16]), (True, [10])])
def test_both_engines_and_the_exports_read_a_board_alike(shallow, inputs):
    def module(engine):
        network = {"image_features": 8, "shallow_cnn": shallow}
        options = {"env_options": {"frame_stack": 2}, "network": network}
        return small(lambda: Bandit(grid(3, 3, 5)), engine=engine, **options)

    before, fused, autograd = module("torch"), fit(module("fused")), fit(module("torch"))
    assert [p.shape[1] for p in fused.actor.parameters() if p.ndim == 4] == inputs
    moved = (weights(autograd) - weights(before)).norm()
    assert (weights(fused) - weights(autograd)).norm() < 0.02 * moved
    seen = np.random.default_rng(0).integers(2, size=(4, 2, 3, 3, 5), dtype=np.uint8)
    for suffix in ("py", "onnx", "pt2"):
        fused.export(f"policy.{suffix}")
    for found in (
        runpy.run_path("policy.py")["predict"](seen)[0],
        onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": seen})[0],
        torch.export.load("policy.pt2").module()(torch.from_numpy(seen)),
    ):
        np.testing.assert_allclose(found, fused.predict(seen)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "kernels"),
    [
        # 112 filters at 3x3 places, and 16 at 8x8, both give about 1,024 numbers.
        ((4, 4, 16), [(112, 16, 2, 2)]),
        ((10, 10, 4), [(16, 4, 3, 3)]),
        ((12, 12, 4), [(16, 4, 3, 3), (32, 16, 3, 3)]),
    ],
)
def test_the_preset_gives_a_smaller_board_more_filters(shape, kernels):
    actor = PPOModule(lambda: Bandit(grid(*shape), Discrete(4))).actor
    assert [tuple(p.shape) for p in actor.parameters() if p.ndim == 4] == kernels


def test_a_run_with_two_convolutions_resumes_and_warm_starts_under_the_preset():
    def board():
        return Bandit(grid(4, 4, 3), Discrete(4))

    path = save(first := fit(small(board, engine="torch")))
    started = PPOModule(board, init_from=path)
    assert torch.equal(weights(started), weights(first))
    assert started.settings.learning_rate == (1e-3, 0)
    settings = {"total_timesteps": 2 * first.env_steps, "engine": "torch"}
    resumed = fit(PPOModule(board, **settings), ckpt_path=path)
    assert resumed.env_steps > first.env_steps and len(weights(resumed)) == len(weights(first))


def test_a_warm_start_keeps_the_channels():
    def cube():
        return Bandit(grid(4, 4, 4))

    path = save(first := fit(small(cube, network={"channels": "first"}, engine="torch")))
    seen = np.random.default_rng(0).integers(2, size=(3, 4, 4, 4))
    assert np.array_equal(PPOModule(cube, init_from=path).predict(seen)[0], first.predict(seen)[0])
    with pytest.raises(PPOError, match=r"network\.channels cannot change"):
        PPOModule(cube, init_from=path, network={"channels": "last"})


def test_a_resume_refuses_another_upper_bound_since_that_scales_the_image():
    def module(high):
        return small(lambda: Bandit(Box(0, high, (4, 4, 3), np.uint8)), engine="torch")

    with pytest.raises(PPOError, match=r"space of the checkpoint is Box\(0, 9,"):
        fit(module(255), ckpt_path=save(fit(module(9))))

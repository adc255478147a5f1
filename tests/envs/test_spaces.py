import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.utils.env_checker import data_equivalence

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import UNIT, Bandit, Counter
from tests.support.running import Watch, fit, learn, save, small, watch
from tests.support.spaces import random_space, samples, stack, unstack

OFFSET = [Discrete(3, start=10), MultiDiscrete([2, 11], start=[0, 25])]


@pytest.mark.filterwarnings("ignore:.*Casting input x to numpy array")
@pytest.mark.parametrize("seed", range(20))
def test_nested_spaces_train_predict_and_reload(seed, engine):
    rng = np.random.default_rng(seed)
    seen, done = random_space(rng), random_space(rng)
    settings = {"n_steps": 8, "n_envs": 2, "total_timesteps": 16, "network": {"log_std_init": 1}}
    module = fit(small(lambda: Bandit(seen, done, length=3), engine=engine, **settings))
    loaded = PPOModule.load_from_checkpoint(save(module))
    observations = samples(seen, 3)
    for observation in observations:
        assert done.contains(module.predict(observation, deterministic=False)[0])
        assert data_equivalence(module.predict(observation), loaded.predict(observation), True)
    actions = unstack(done, loaded.predict(stack(seen, observations))[0])
    assert [done.contains(action) for action in actions] == [True] * 3


@pytest.mark.parametrize("space", [*OFFSET, MultiDiscrete([[2, 3], [4, 5]]), MultiBinary((2, 3))])
def test_a_copy_task_is_learned(space, engine):
    def copies():
        return Bandit(space, space, lambda seen, action: np.sum(seen == action))

    module = learn(copies, 8000, engine=engine)
    for observation in samples(space, 20):
        action, _ = module.predict(observation)
        assert space.contains(action) and np.array_equal(action, observation)
        assert isinstance(space, Discrete) or action.dtype == space.dtype


def test_a_discrete_action_can_be_a_key(engine):
    table = {10: 0.0, 11: 1.0, 12: 0.0}
    module = learn(lambda: Bandit(UNIT, OFFSET[0], lambda _, a: table[a]), 1000, engine=engine)
    action, state = module.predict(np.zeros(1))
    assert (type(action), table[action], state) == (int, 1, None)


def test_blackjack_trains_as_it_is(engine):
    module = learn("Blackjack-v1", 6000, engine=engine)
    assert module.predict((20, 10, 0))[0] == 0


def test_a_deep_leaf_is_read(engine):
    seen = Dict(noise=UNIT, deep=Dict(pair=Tuple([UNIT, Discrete(2)])))

    def score(observation, action):
        return action == observation["deep"]["pair"][1]

    module = learn(lambda: Bandit(seen, Discrete(2), score), 1500, engine=engine)
    assert module.evaluate(20).mean_return == 1


def test_both_parts_of_a_mixed_action_reach_the_optimum(engine):
    def score(_, action):
        return action["kind"] - (action["amount"][0] - 3) ** 2

    space = Dict(kind=Discrete(2), amount=Box(0, 4, (1,)))
    action, _ = learn(lambda: Bandit(UNIT, space, score), 5000, engine=engine).predict([0])
    assert action["kind"] == 1 and action["amount"] == pytest.approx([3], abs=0.15)


@pytest.mark.parametrize("low", [-np.inf, 0, np.finfo(np.float32).min])
def test_unbounded_actions_approach_the_optimum(low, engine):
    def env():
        return Bandit(UNIT, Box(low, np.inf, (1,)), lambda _, action: -((action[0] - 3) ** 2))

    assert learn(env, 9000, engine=engine).predict([0])[0] == pytest.approx([3], abs=0.2)


@pytest.mark.parametrize(
    "space",
    [
        Box(-0.1, 0.1, (2,), np.float64),
        Box(-0.1, 0.3, (), np.float32),
        Box(np.float32([0.7, -0.1]), np.float32([0.7, 0.1])),
    ],
)
def test_actions_at_the_bounds_are_contained(space, engine):
    taken = []

    def env():
        return Bandit(UNIT, space, lambda _, action: taken.append(action) or 0)

    module = fit(small(env, engine=engine, network={"log_std_init": 3}))
    taken += [module.predict([0], deterministic=False)[0] for _ in range(9)]
    assert all(map(space.contains, taken))
    np.testing.assert_array_equal([np.min(taken, 0), np.max(taken, 0)], [space.low, space.high])


class BrightSpot(Bandit):
    """Which half of the picture holds the bright pixels?"""

    def __init__(self, shape, beside=False):
        image = Box(0, 255, shape, np.uint8)
        space = Dict(image=image, other=UNIT) if beside else image
        super().__init__(space, Discrete(2), lambda _, action: action == self.side)
        self._shape, self._beside = shape, beside

    def observe(self):
        self.side, image = self.np_random.integers(2), np.zeros(self._shape, np.uint8)
        picture = image if self._shape[-1] == 3 else np.moveaxis(image, 0, -1)
        size = len(picture)
        spot, place = max(size // 7, 1), (1 + 2 * self.side) * size // 4
        picture[2 : 2 + spot, place : place + spot, 0] = 255
        return {"image": image, "other": np.zeros(1, np.float32)} if self._beside else image


@pytest.mark.parametrize(
    ("shape", "beside", "share"),
    [((84, 84, 3), False, True), ((3, 84, 84), False, True), ((7, 7, 3), True, False)],
)
def test_images_are_learned_and_stay_bytes(shape, beside, share):
    settings = {"n_envs": 4, "batch_size": 32, "n_epochs": 2, "learning_rate": 5e-4}
    network = {"share_encoder": share}
    module = learn(
        lambda: BrightSpot(shape, beside), 320, w := Watch(), network=network, **settings
    )
    (images,) = w.rollouts[0].observations.images
    assert (images.dtype, images.shape[1:]) == (torch.uint8, shape)
    assert any(isinstance(part, torch.nn.Conv2d) for part in module.actor.modules())
    assert any(isinstance(part, torch.nn.Conv2d) for part in module.critic.modules()) != share
    env = BrightSpot(shape, beside)
    for seed in range(8):
        assert module.predict(env.reset(seed=seed)[0])[0] == env.side


def test_thousands_of_states_cost_one_column(engine):
    watcher = watch(small(lambda: Bandit(Discrete(5000), Discrete(2)), engine=engine))
    assert watcher.rollouts[0].observations.features.shape == (128, 1)


def test_an_observation_outside_its_categories_is_named(engine):
    env = gymnasium.wrappers.TransformObservation(Bandit(), lambda _: 13, OFFSET[0])
    with pytest.raises(PPOError, match="observation holds 13, outside Discrete"):
        fit(small(env, engine=engine))


@pytest.mark.parametrize(
    "leaf",
    [spaces.Text(4), spaces.Graph(UNIT, None), spaces.Sequence(UNIT), spaces.OneOf([UNIT, UNIT])],
)
def test_unsupported_leaves_are_refused_by_path(leaf):
    nested, kind = Dict(a=Tuple([UNIT, leaf])), type(leaf).__name__
    if kind in ("Text", "OneOf"):
        with pytest.raises(PPOError, match=f"observation.a.1 is a {kind}.*FilterObservation"):
            PPOModule(Bandit(nested, UNIT))
    with pytest.raises(PPOError, match=f"action.a.1 is a {kind}.*TransformAction"):
        PPOModule(Bandit(UNIT, nested))


@pytest.mark.parametrize("length", [2, 20])
def test_each_sample_keeps_its_own_image(length):
    def env():
        space = Dict(image=Box(0, 255, (40, 40, 3), np.uint8), t=UNIT)
        return gymnasium.wrappers.TransformObservation(
            Counter(length), lambda t: {"image": np.full((40, 40, 3), t, np.uint8), "t": t}, space
        )

    for rollout in watch(small(env, n_envs=3, n_epochs=1)).rollouts:
        t, (images,), _ = rollout.observations
        assert images.flatten(1).eq(t).all() and t[rollout.successor].eq(t[:96] + 1).all()

"""A run that starts from demonstrations clones them, and never does worse than the clone."""

import json
import logging
import sys
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from benchmarks.brought import Dispatch, Dock, apparent_tardiness_cost, damped_controller
from ppo_lightning import PPOError, PPOModule
from ppo_lightning.extensions.cloning import fitting
from ppo_lightning.tools.search.configs import RunConfig
from ppo_lightning.tools.search.resuming import record_of
from tests.support.command import LAST, SHORT, run
from tests.support.envs import Bandit, Recall, Rules
from tests.support.running import differences, fit, fit_and_save, small, watch, weights


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(fitting, "_FEWEST_STEPS", 100)
    monkeypatch.setattr(fitting, "_MOST_STEPS", 300)


def logged(env, rule, episodes):
    rows = []
    for seed in range(episodes):
        (seen, info), done, is_first = env.reset(seed=seed), False, True
        while not done:
            rows.append((seen, action := rule(seen), is_first, info.get("action_mask")))
            seen, _, terminated, truncated, info = env.step(action)
            done, is_first = terminated or truncated, False
    names = "observations", "actions", "episode_starts", "action_masks"
    columns = zip(names, zip(*rows, strict=True), strict=True)
    return {name: np.array(column) for name, column in columns if column[0] is not None}


def saved(arrays):
    np.savez("logs.npz", **arrays)
    return "logs.npz"


def test_a_clone_docks_and_is_scored_and_kept_before_the_first_update():
    logs = saved(logged(Dock(), damped_controller, 50))
    # This rate wrecks the policy once the critic has had its time.
    module = small(Dock, demonstrations=logs, total_timesteps=1280, learning_rate=0.1)
    last = fit_and_save(module, "run")
    best = PPOModule.load_from_checkpoint("run", env=Dock)
    assert best.env_steps == 0 and best.evaluate().mean_return > 7
    assert PPOModule.load_from_checkpoint(last, env=Dock).evaluate().mean_return < 0


def test_the_critic_learns_before_the_actor_moves_and_a_resume_does_not_clone_again(caplog):
    logs = saved(logged(Dock(), damped_controller, 10))

    def module():
        return small(Dock, demonstrations=logs, total_timesteps=1024)

    half = fit_and_save(first := module(), "parts", max_epochs=1)
    clone = first.live_run.state.features["clone_penalty"]["weights"]
    moved = {k.split(".")[0] for k, p in first.policy.named_parameters() if not p.equal(clone[k])}
    assert moved == {"critic"}
    whole = fit_and_save(module(), "whole")
    caplog.clear()
    with caplog.at_level(logging.INFO):
        assert differences(whole, fit_and_save(module(), "parts", ckpt_path=half)) == []
    assert "Cloned" not in caplog.text


@pytest.mark.parametrize("memory", [None, "gru", "lstm"])
def test_the_kernels_clone_as_autograd_does(memory, monkeypatch):
    monkeypatch.setattr(fitting, "_MOST_STEPS", 20)
    settings = {"demonstrations": logged(Dock(), damped_controller, 12), "total_timesteps": 1}
    modules = [
        small(Dock, engine=e, network={"memory": memory}, **settings) for e in ("fused", "torch")
    ]
    before = weights(modules[0].actor)
    fused, autograd = (weights(fit(module).actor) for module in modules)
    assert 0 < (fused - autograd).norm() < 1e-3 * (autograd - before).norm()


def test_the_noise_is_that_of_the_demonstrator():
    rng = np.random.default_rng(0)
    seen = rng.uniform(-1, 1, (3000, 1))
    actions = np.hstack([seen + rng.normal(0, 0.6, seen.shape), seen])
    logs = saved({"observations": seen, "actions": actions})
    module = fit(small(lambda: Bandit(action_space=Box(-4, 4, (2,))), demonstrations=logs))
    std = 4 * module.actor.log_std.detach().exp()
    assert std.tolist() == pytest.approx([0.6, 4 * fitting._LEAST_STD], rel=0.15)


def test_the_pull_holds_the_policy_near_the_clone(monkeypatch):
    def drift(pull):
        monkeypatch.setattr("ppo_lightning.extensions.cloning.kl_penalty._KL_COEFFICIENT", pull)
        env = lambda: Bandit(score=lambda _, action: action[0])  # noqa: E731
        logs = {"observations": np.linspace(-1, 1, 64)[:, None], "actions": np.full((64, 1), 0.3)}
        module = small(env, demonstrations=logs, total_timesteps=2560, learning_rate=1e-3)
        return fit(module).predict([0.0])[0][0] - 0.3

    assert 0 < drift(1.0) < drift(0.0) / 2


def test_with_memory_and_masks():
    class Expert:
        def __call__(self, seen):
            self.cue = seen["cue"] or self.cue
            return self.cue if seen["clock"] == 2 else int(env._legal.argmax())

    arrays = logged(env := Recall(), Expert(), 200)
    seen = arrays.pop("observations")
    arrays |= {f"observations.{key}": [one[key] for one in seen] for key in ("cue", "clock")}
    module = small(Recall, demonstrations=saved(arrays), network={"memory": "gru"}, engine="torch")
    assert fit(module).evaluate().mean_return == 1


def test_a_rule_over_a_set():
    settings = {
        "sets": {"choose_from": "observation", "hidden_size": 16},
        "total_timesteps": 10_000,
    }
    module = small(lambda: Dispatch(2, 6), demonstrations=apparent_tardiness_cost, **settings)
    fit(module, max_epochs=1)
    jobs = [Dispatch(6, 6).reset(seed=seed)[0] for seed in range(100)]
    assert (module.predict(jobs)[0] == [*map(apparent_tardiness_cost, jobs)]).mean() > 0.8


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """The folder of a Minari dataset's files."""
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, episodes = gymnasium.make("CartPole-v1", max_episode_steps=100), []
    for seed in range(10):
        seen, actions = [env.reset(seed=seed)[0]], []
        for _ in range(100):
            actions.append(int(seen[-1] @ [0.1, 0.5, 10, 2] > 0))
            seen.append(env.step(actions[-1])[0])
        ends = {"terminations": [False] * 100, "truncations": [False] * 99 + [True]}
        episodes.append(
            EpisodeBuffer(observations=seen, actions=actions, rewards=[1.0] * 100, **ends)
        )
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("cartpole/rule-v0", episodes, env=env)
    return tmp_path / "cartpole/rule-v0/data"


def test_a_minari_dataset_without_spaces_imports_nothing(dataset, monkeypatch):
    metadata = json.loads((dataset / "metadata.json").read_text())
    del metadata["observation_space"]
    spec = json.loads(metadata["env_spec"]) | {"entry_point": "named_by_data:Env"}
    (dataset / "metadata.json").write_text(json.dumps(metadata | {"env_spec": json.dumps(spec)}))
    (dataset / "named_by_data.py").write_text("from tests.support.envs import Bandit as Env")
    monkeypatch.syspath_prepend(dataset)
    with pytest.raises(PPOError, match="stores no spaces"):
        fit(small(demonstrations="minari:cartpole/rule-v0"))
    assert "named_by_data" not in sys.modules


def test_minari_without_h5py_says_what_to_install(dataset, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "minari.dataset._storages.hdf5_storage")
    with pytest.raises(PPOError, match=r"pip install .minari\[hdf5"):
        fit(small(demonstrations="minari:cartpole/rule-v0"))


def test_the_command_reads_a_minari_dataset(dataset):
    run(f"fit --model.env CartPole-v1 {SHORT} --model.demonstrations minari:cartpole/rule-v0")
    assert PPOModule.load_from_checkpoint(LAST).evaluate(2).mean_return > 400


class Hold(gymnasium.Env):
    """Bring a level to 0 and keep it there."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))

    def __init__(self, spread=5):
        self.spread = spread

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.age = self.np_random.uniform(-self.spread, self.spread, 1), 0
        return self.level.astype(np.float32), {}

    def step(self, action):
        self.level = self.level + action + self.np_random.normal(0, 5e-4)
        self.age += 1
        return self.level.astype(np.float32), -abs(self.level[0]), False, self.age == 20, {}


def held(**settings):
    return PPOModule(Hold, **{"total_timesteps": 16_384, "seed": 0} | settings)


@pytest.mark.parametrize(("spread", "gain"), [(0.002, 0.5), (5, 0.05)], ids=["narrow", "weak"])
def test_poor_logs_leave_a_run_no_worse_than_none(spread, gain):
    logs = saved(logged(Hold(spread), lambda seen: -gain * seen, 50))
    with_logs, without = (fit(held(demonstrations=one)).evaluate(30) for one in (logs, None))
    assert with_logs.mean_return > 1.15 * without.mean_return


def test_a_harmful_clone_is_set_aside_and_the_run_is_that_without_it():
    logs = saved(logged(Hold(), lambda seen: seen.clip(-1, 1), 20))
    without = fit_and_save(held(), "without", max_epochs=2)
    half = fit_and_save(held(demonstrations=logs), "parts", max_epochs=1)
    resumed = fit_and_save(held(demonstrations=logs), "parts", ckpt_path=half, max_epochs=2)
    assert all("unasked_steps" in name for name in differences(without, resumed))


def test_a_clone_that_needs_little_noise_keeps_it():
    module = PPOModule(Dock, demonstrations=damped_controller, total_timesteps=50_000, seed=0)
    assert fit(module, max_epochs=1).actor.log_std.exp().max() < 0.1


def test_the_statistics_are_the_environments_even_if_frozen():
    logs = saved(logged(Hold(0.002), lambda seen: -seen, 20))
    module = fit(small(Hold, demonstrations=logs, normalize={"frozen": True}))
    assert 1 < module.policy.observation_statistics.moments.variance[0] < 25


def clone_of(demonstrations, env=Hold, **settings):
    return weights(fit(small(env, demonstrations=demonstrations, engine="torch", **settings)))


def test_episodes_may_be_marked_at_their_ends(monkeypatch):
    monkeypatch.setattr(fitting, "_MOST_STEPS", 20)
    arrays, memory = logged(Hold(), lambda seen: -seen / 9, 6), {"memory": "lstm"}
    expected = clone_of(saved(arrays), network=memory)
    ends, early = np.roll(arrays.pop("episode_starts"), -1), np.arange(120) < 60
    for flags in (
        {"dones": ends[:, None].astype(float)},
        {"terminations": ends & early, "truncations": ends & ~early},
    ):
        assert clone_of(saved(arrays | flags), network=memory).equal(expected)
    with pytest.raises(PPOError, match="must say where their episodes begin"):
        clone_of(saved(arrays), network=memory)


def test_an_unused_array_of_objects_is_ignored():
    arrays = logged(Hold(), lambda seen: -seen / 9, 2)
    assert clone_of(saved(arrays | {"infos": [{}] * 40})).equal(clone_of(saved(arrays)))


def test_a_damaged_array_is_named():
    np.savez_compressed("logs.npz", **logged(Hold(), lambda seen: -seen / 9, 9))
    data = Path("logs.npz").read_bytes()
    Path("logs.npz").write_bytes(data[:66] + b"\xff" * 20 + data[86:])
    with pytest.raises(PPOError, match="logs.npz: the array 'observations' is damaged"):
        clone_of("logs.npz")


def test_a_function_is_restarted_with_its_environment():
    class Flaky(Hold):
        def step(self, action):
            if self.np_random.random() < 0.02:
                raise ConnectionError
            return super().step(action)

    options = {"max_restarts": 100}
    module = fit(small(Flaky, demonstrations=lambda seen: -seen / 9, env_options=options))
    assert module.predict([3.0])[0] == pytest.approx([-1 / 3], abs=0.05)
    assert module.live_run.state.restarts > 3


def test_a_mapping_or_a_data_frame_is_read_as_the_file_is():
    pandas = pytest.importorskip("pandas")
    arrays = logged(Hold(), lambda seen: -seen / 9, 3)
    frame = pandas.DataFrame({name: array.ravel() for name, array in arrays.items()})
    frame = frame.set_axis(range(100, 160)).assign(operator="Kim")
    cells = {**frame, "observations": frame[["observations"]], "actions": list(arrays["actions"])}
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    expected = clone_of(saved(arrays))
    assert all(clone_of(one).equal(expected) for one in (frame, cells, tensors))
    with pytest.raises(PPOError, match="in row 4, observation holds nan"):
        clone_of(frame.assign(observations=frame["observations"].drop(104)))


def test_a_mapping_may_be_nested_like_the_space():
    def env():
        return Bandit(Dict(a=Box(-1, 1, (1,)), b=Discrete(2)))

    a, b = np.linspace(-1, 1, 40), [0, 1] * 20
    flat = saved({"observations.a": a[:, None], "observations.b": b, "actions": a[:, None]})
    assert clone_of({"observations": {"a": a, "b": b}, "actions": a}, env).equal(
        clone_of(flat, env)
    )


def test_a_mapping_is_stored_as_a_digest_and_a_resume_does_not_need_it():
    arrays = logged(Hold(), lambda seen: -seen / 9, 3)

    def module(given):
        return small(Hold, demonstrations=given, total_timesteps=512)

    whole = fit_and_save(module(arrays), "whole")
    half = fit_and_save(module(arrays), "parts", max_epochs=1)
    loaded = PPOModule.load_from_checkpoint(half, env=Hold)
    stored = loaded.hparams["demonstrations"]
    assert stored == module(arrays).hparams["demonstrations"] and len(str(stored)) < 80
    assert differences(whole, fit_and_save(loaded, "parts", ckpt_path=half)) == []

    def identity(given):
        config = RunConfig.read({"env": Hold, "demonstrations": given})
        return str(record_of(config, config.build())), json.dumps(config.plain())

    assert identity(arrays) == identity({name: x.copy() for name, x in reversed(arrays.items())})
    other = identity(arrays | {"actions": arrays["actions"] / 2})
    assert not {*other} & {*identity(arrays)}


def spoiled(name, row, value):
    def change(arrays):
        arrays[name] = arrays[name].astype(np.result_type(arrays[name], np.array(value)))
        arrays[name][row] = value

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (spoiled("observations", 7, np.nan), "in row 7, observation holds nan"),
        (spoiled("actions", 8, 6), "action holds 6 in row 8"),
        (spoiled("actions", 9, 0.5), "action holds 0.5 in row 9"),
        (spoiled("action_masks", 3, 0), "in row 3, .* forbids"),
        (spoiled("episode_starts", 4, 2), "in row 4, episode_starts holds 2"),
        (spoiled("actions", 0, "left"), "in row 0, action must hold numbers"),
        (spoiled("actions", 0, None), "never unpickled"),
        (
            lambda a: a.update(observations=a["observations"].repeat(2, 1)),
            "in row 0, observation has shape",
        ),
        (lambda a: a.update(actions=a["actions"][1:]), "actions has 19, .* observations has 20"),
        (lambda a: a.pop("actions"), "no array 'actions'"),
    ],
)
def test_bad_data_is_refused_by_its_row(change, message):
    env = Rules()
    change(arrays := logged(env, lambda _: env.legal.argmax(), 4))
    with pytest.raises(PPOError, match=message):
        fit(small(Rules, demonstrations=saved(arrays)))


@pytest.mark.parametrize(
    ("env", "given", "message"),
    [
        (Bandit, {"observations": [[0], [0]], "actions": [[0], [2]]}, "row 1, the action holds 2"),
        (Bandit, "absent.npz", "cannot be read"),
        (Rules, lambda _: 0, "step .* which the action mask forbids"),
        (lambda: Bandit(action_space=Discrete(2)), lambda _: 2, "step 1 .* holds 2"),
    ],
)
def test_what_cannot_be_cloned_is_named(env, given, message):
    with pytest.raises(PPOError, match=message):
        fit(small(env, demonstrations=saved(given) if isinstance(given, dict) else given))


def test_the_actors_rate_is_steered_until_all_passes_fit_and_resumes(engine):
    def quiet(**update):
        sizes = {"total_timesteps": 2560, "n_epochs": 4, "learning_rate": 0.003, "target_kl": 0.02}
        network = {"log_std_init": -3}
        return small("Pendulum-v1", engine=engine, network=network, update=update, **sizes)

    unsteered, steered = watch(plain := quiet()), watch(module := quiet(fit_actor_rate=True))
    assert plain.live_run.state.passes < 40 and module.live_run.state.passes > 60
    # The first update is the same in both, as the rate has not been steered yet.
    unsteered_kl, steered_kl = (one.series("train/approx_kl")[1:] for one in (unsteered, steered))
    assert max(unsteered_kl) > 2 * max(steered_kl)
    assert 0.005 < np.median(steered.series("train/approx_kl")[5:]) < 0.02
    assert module.trainer.optimizers[1].param_groups[0]["lr"] == 0.003
    whole = fit_and_save(quiet(fit_actor_rate=True), "whole", max_epochs=4)
    half = fit_and_save(quiet(fit_actor_rate=True), "parts", max_epochs=2)
    resumed = fit_and_save(quiet(fit_actor_rate=True), "parts", ckpt_path=half, max_epochs=4)
    assert not differences(whole, resumed)

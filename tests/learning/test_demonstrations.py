"""A run that starts from demonstrations clones them, and never does worse than the clone."""

import logging

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from benchmarks.brought import Dispatch, Dock, apparent_tardiness_cost, damped_controller
from ppo_lightning import PPOError, PPOModule
from ppo_lightning.learning import cloning
from tests.support.command import LAST, SHORT, run
from tests.support.envs import Bandit, Recall, Rules
from tests.support.running import differences, fit, fit_and_save, small, watch


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(cloning, "_FEWEST_STEPS", 100)
    monkeypatch.setattr(cloning, "_MOST_STEPS", 300)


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
    def module():
        return small(Dock, demonstrations=damped_controller, total_timesteps=1024)

    half = fit_and_save(first := module(), "parts", max_epochs=1)
    clone = first.live_run.state.clone
    moved = {k.split(".")[0] for k, p in first.policy.named_parameters() if not p.equal(clone[k])}
    assert moved == {"critic"}
    whole = fit_and_save(module(), "whole")
    caplog.clear()
    with caplog.at_level(logging.INFO):
        assert differences(whole, fit_and_save(module(), "parts", ckpt_path=half)) == []
    assert "Cloned" not in caplog.text


def test_the_noise_is_that_of_the_demonstrator():
    rng = np.random.default_rng(0)
    seen = rng.uniform(-1, 1, (3000, 1))
    actions = np.hstack([seen + rng.normal(0, 0.6, seen.shape), seen])
    logs = saved({"observations": seen, "actions": actions})
    module = fit(small(lambda: Bandit(action_space=Box(-4, 4, (2,))), demonstrations=logs))
    std = 4 * module.actor.log_std.detach().exp()
    assert std.tolist() == pytest.approx([0.6, 4 * cloning._LEAST_STD], rel=0.15)


def test_the_pull_holds_the_policy_near_the_clone(monkeypatch):
    def drift(pull):
        monkeypatch.setattr("ppo_lightning.learning.anchor._PULL", pull)
        env = lambda: Bandit(score=lambda _, action: action[0])  # noqa: E731
        module = small(
            env, demonstrations=lambda _: [0.0], total_timesteps=2560, learning_rate=1e-3
        )
        return fit(module).predict([0.0])[0][0]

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
    assert watch(module).series("eval/mean_reward") == [1]


def test_a_rule_over_a_set():
    settings = {
        "sets": {"choose_from": "observation", "hidden_size": 16},
        "total_timesteps": 10_000,
    }
    module = small(lambda: Dispatch(2, 6), demonstrations=apparent_tardiness_cost, **settings)
    fit(module, max_epochs=1)
    jobs = [Dispatch(6, 6).reset(seed=seed)[0] for seed in range(100)]
    assert (module.predict(jobs)[0] == [*map(apparent_tardiness_cost, jobs)]).mean() > 0.8


@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*env_spec")
def test_the_command_reads_a_minari_dataset(tmp_path, monkeypatch):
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
    minari.create_dataset_from_buffers("cartpole/rule-v0", episodes, env=env)
    run(f"fit --model.env CartPole-v1 {SHORT} --model.demonstrations minari:cartpole/rule-v0")
    assert PPOModule.load_from_checkpoint(LAST).evaluate(2).mean_return > 400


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
    assert max(unsteered.series("train/approx_kl")) > 2 * max(steered.series("train/approx_kl"))
    assert 0.005 < np.median(steered.series("train/approx_kl")[5:]) < 0.02
    assert module.trainer.optimizers[1].param_groups[0]["lr"] == 0.003
    whole = fit_and_save(quiet(fit_actor_rate=True), "whole", max_epochs=4)
    half = fit_and_save(quiet(fit_actor_rate=True), "parts", max_epochs=2)
    resumed = fit_and_save(quiet(fit_actor_rate=True), "parts", ckpt_path=half, max_epochs=4)
    assert not differences(whole, resumed)

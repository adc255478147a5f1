"""One contender of `speed.py`, in a process of its own: `contender.py CASE NAME FOLDER`.

It trains without end, and pauses between rollouts whenever its turn is over. A line on standard
input gives the next turn's seconds and whether to time its phases; a JSON line reports the turn.
"""

import collections
import contextlib
import itertools
import json
import os
import pkgutil
import resource
import sys
import time
import types

import gymnasium
from cases import CASES
from threadpoolctl import threadpool_info

WARM_UP_ROLLOUTS = 2


class Turns:
    def __init__(self):
        self.phases = collections.Counter()
        self.on_phases_wanted = None
        self._rollouts = 0
        self._seconds = self._started = self._first_step = 0

    def rollout_ended(self, steps):
        self._rollouts += 1
        elapsed = time.perf_counter() - self._started
        if self._rollouts < WARM_UP_ROLLOUTS or elapsed < self._seconds:
            return
        report = {
            "steps_per_second": (steps - self._first_step) / elapsed,
            "phases": {name: seconds / elapsed for name, seconds in self.phases.items()},
            "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
            "blas": sorted(
                {pool["architecture"] for pool in threadpool_info() if "architecture" in pool}
            ),
        }
        print("REPORT", json.dumps(report), flush=True)
        if not (line := sys.stdin.readline()):
            os.killpg(0, 9)
        self._seconds, wants_phases = json.loads(line)
        if wants_phases:
            self.on_phases_wanted()
        self._started, self._first_step = time.perf_counter(), steps

    def time_calls(self, owner, method, phase, within=None):
        """Count a method's time to `phase`, and take it from the phase that it runs `within`."""
        original = getattr(owner, method)

        def timed(*args, **kwargs):
            started = time.perf_counter()
            result = original(*args, **kwargs)
            self.add(phase, within, time.perf_counter() - started)
            return result

        setattr(owner, method, timed)

    def add(self, phase, within, seconds):
        self.phases[phase] += seconds
        if within:
            self.phases[within] -= seconds


def resolved(options):
    return {
        name: pkgutil.resolve_name(value) if str(value).startswith("custom.") else value
        for name, value in options.items()
    }


def run_rl_tools(case, turns):
    """It takes continuous actions in [-1, 1], and cannot share a process with PyTorch."""
    import rltools

    def make():
        env = gymnasium.make(case.env, disable_env_checker=True)
        is_scaled = (env.action_space.high == 1).all()
        return env if is_scaled else gymnasium.wrappers.RescaleAction(env, -1, 1)

    state = rltools.PPO(
        make,
        enable_evaluation=False,
        interface_name=case.env.partition("-")[0],
        STEP_LIMIT=10**6,
        N_ENVIRONMENTS=case.n_envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=case.n_steps,
        BATCH_SIZE=case.batch_size,
        N_EPOCHS=case.n_epochs,
        ACTOR_ACTIVATION_FUNCTION="FAST_TANH",
        CRITIC_ACTIVATION_FUNCTION="FAST_TANH",
        ACTION_ENTROPY_COEFFICIENT=0.0,
        OPTIMIZER_ALPHA=3e-4,
        EPISODE_STEP_LIMIT=gymnasium.spec(case.env).max_episode_steps,
    ).State(0)
    turns.on_phases_wanted = lambda: None
    for rollouts in itertools.count(1):
        state.step()
        turns.rollout_ended(rollouts * case.n_envs * case.n_steps)


def run_stable_baselines(case, contender, turns):
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env

    algorithm = pkgutil.resolve_name(contender.library)
    make = case.env if callable(case.env) else lambda: gymnasium.make(case.env)
    model = algorithm(
        env=make_vec_env(make, case.n_envs),
        n_steps=case.n_steps,
        batch_size=case.batch_size,
        n_epochs=case.n_epochs,
        seed=0,
        device=contender.device,
        **resolved(contender.options),
    )

    def time_phases():
        turns.time_calls(model.env, "step", "environment")
        acts = "predict_all" if contender.library == "sbx.PPO" else "forward"
        turns.time_calls(model.policy, acts, "acting")
        turns.time_calls(model, "train", "update")

    class Pause(stable_baselines3.common.callbacks.BaseCallback):
        def _on_rollout_start(self):
            if model.num_timesteps:
                turns.rollout_ended(model.num_timesteps)

        def _on_step(self):
            return True

    turns.on_phases_wanted = time_phases
    model.learn(10**10, callback=Pause())


def run_rsl_rl(case, contender, turns):
    from rsl_rl_peer import make_runner

    runner = make_runner(case.env(), device=contender.device, **contender.options)

    def time_phases():
        turns.time_calls(runner.env, "step", "environment")
        turns.time_calls(runner.alg, "act", "acting")
        turns.time_calls(runner.alg, "update", "update")

    turns.on_phases_wanted = time_phases
    runner.iteration_callbacks.append(
        lambda _, number, *__: turns.rollout_ended((number + 1) * case.n_envs * case.n_steps)
    )
    runner.learn(10**6)


def run_ppo_lightning(case, contender, turns, folder):
    import lightning
    from lightning.pytorch.loggers import CSVLogger

    from ppo_lightning import PPOModule
    from ppo_lightning.rollout import collector
    from ppo_lightning.update.learner import Learner

    options = {"env": case.env, "module": PPOModule} | resolved(contender.options)
    module = options.pop("module")(
        preset=None,
        total_timesteps=10**10,
        seed=0,
        n_envs=case.n_envs // contender.processes,
        n_steps=case.n_steps,
        batch_size=case.batch_size,
        n_epochs=case.n_epochs,
        update={"recompute_advantages": False} | options.pop("update", {}),
        **options,
    )

    def time_phases():
        act = Learner.act

        @contextlib.contextmanager
        def timed_act(*args):
            with act(*args) as acting:
                own = types.SimpleNamespace(choose=acting.choose)
                turns.time_calls(own, "choose", "acting", within="environment")
                yield acting._replace(choose=own.choose)

        Learner.act = timed_act
        turns.time_calls(collector, "run_steps", "environment")
        turns.time_calls(Learner, "estimate_advantages", "update")
        turns.time_calls(Learner, "run_pass", "update")

    class Pause(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            if module.env_steps and trainer.is_global_zero:
                turns.rollout_ended(module.env_steps)

    turns.on_phases_wanted = time_phases
    lightning.Trainer(
        accelerator=contender.device,
        devices=contender.processes,
        strategy="ddp" if contender.processes > 1 else "auto",
        logger=CSVLogger(folder),
        callbacks=[Pause()],
    ).fit(module)


if __name__ == "__main__":
    case = CASES[sys.argv[1]]
    contender = case.contenders[sys.argv[2]]
    if contender.library == "ppo_lightning":
        run_ppo_lightning(case, contender, Turns(), sys.argv[3])
    elif contender.library == "rsl_rl":
        run_rsl_rl(case, contender, Turns())
    elif contender.library == "rltools.PPO":
        run_rl_tools(case, Turns())
    else:
        run_stable_baselines(case, contender, Turns())

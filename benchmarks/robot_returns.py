"""Score the default settings in batched simulators, beside rsl_rl, at equal steps.

`robots` needs rsl-rl-lib for the peer. `mjlab` needs the environment of `make test-simulators`, and
gives rsl_rl the settings that mjlab ships for the task. Each score is the mean return of the
deterministic policy, over one new episode in each environment.
"""

import argparse
import contextlib
import dataclasses
import io
import sys
import time

import lightning
import robots
import rsl_rl_peer
import torch

from ppo_lightning import PPOModule

EVALUATION_SEED = 10**6


def make_mjlab(task, n_envs):
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    cfg = load_env_cfg(task)
    cfg.scene.num_envs = n_envs
    return ManagerBasedRlEnv(cfg, device="cpu")


def train_ours(env, options, seed):
    """Return the trained policy, as a function of the simulator's observations."""

    class StopEarly(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop |= module.env_steps >= options.steps

    module = PPOModule(env, total_timesteps=options.budget or options.steps, seed=seed)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", callbacks=[StopEarly()], **quiet).fit(module)
    return lambda seen: torch.from_numpy(module.predict(seen)[0])


def train_rsl_rl(env, options, seed):
    from tensordict import TensorDict

    torch.manual_seed(seed)
    if options.task == "robots":
        runner = rsl_rl_peer.make_runner(robots.RslRlRobots(options.n_envs), options.hidden_sizes)
    else:
        from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
        from mjlab.tasks.registry import load_rl_cfg

        config = dataclasses.asdict(load_rl_cfg(options.task))
        runner = MjlabOnPolicyRunner(RslRlVecEnvWrapper(env), config)
    rollout = options.n_envs * runner.cfg["num_steps_per_env"]
    runner.learn(-(-options.steps // rollout), init_at_random_ep_len=True)
    policy = runner.get_inference_policy()
    return lambda seen: policy(
        TensorDict({"policy": seen} if torch.is_tensor(seen) else seen, [options.n_envs])
    )


@torch.inference_mode()
def score(env, policy):
    seen, _ = env.reset(seed=EVALUATION_SEED)
    returns, is_running = torch.zeros(env.num_envs), torch.ones(env.num_envs, dtype=torch.bool)
    while is_running.any():
        seen, rewards, terminated, truncated, _ = env.step(policy(seen))
        returns += rewards * is_running
        is_running &= ~(terminated | truncated)
    return returns.mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", help="robots, or the id of a task of mjlab's")
    parser.add_argument("--library", choices=["ppo_lightning", "rsl_rl"], default="ppo_lightning")
    parser.add_argument("--n-envs", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=3_000_000)
    parser.add_argument("--budget", type=int, help="our total_timesteps, if more than --steps")
    parser.add_argument("--hidden-sizes", type=int, nargs="+", default=[64, 64], help="rsl_rl's")
    parser.add_argument("--seeds", type=int, nargs="+", default=[500, 501, 502])
    options = parser.parse_args()
    train = train_rsl_rl if options.library == "rsl_rl" else train_ours
    for seed in options.seeds:
        with contextlib.redirect_stdout(io.StringIO()):
            is_toy = options.task == "robots"
            env = (
                robots.Robots(options.n_envs)
                if is_toy
                else make_mjlab(options.task, options.n_envs)
            )
            started = time.perf_counter()
            policy = train(env, options, seed)
            seconds, mean_return = time.perf_counter() - started, score(env, policy)
        print(
            f"{options.task}, {options.library}, seed {seed}: {mean_return:.5g} in {seconds:.0f} s"
        )
        sys.stdout.flush()


if __name__ == "__main__":
    main()

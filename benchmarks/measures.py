"""Ways to score a trained module. Each takes it and a number of episodes, and names its scores."""

import collections
import copy
import pkgutil
import statistics

import brought
import gymnasium
import numpy as np

from ppo_lightning.run.evaluator import PolicyEvaluator

# No training episode is likely to have had a seed from here on.
FIRST_SEED = 10**6


def mean_return(module, episodes):
    return {"return": module.evaluate(episodes).mean_return}


def against_random(module, games):
    """Half of the games in each seat."""
    env = pkgutil.resolve_name(module.hparams.env)()
    outcomes, rng = collections.Counter(), np.random.default_rng(0)
    for seed in range(FIRST_SEED, FIRST_SEED + games):
        env.reset(seed=seed)
        ours = env.possible_agents[seed % 2]
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            if terminated or truncated:
                outcomes[reward] += agent == ours
                env.step(None)
            elif agent == ours:
                env.step(module.predict(observation, agent=agent)[0])
            else:
                env.step(rng.choice(np.flatnonzero(observation["action_mask"])))
    return {"games won, %": 100 * outcomes[1] / games, "games lost, %": 100 * outcomes[-1] / games}


def team_return(module, episodes):
    return {"return": _play(module, episodes)[0]}


def heard_and_muted(module, episodes):
    """The reward is minus the listener's squared distance to the goal."""

    def mute(observations):
        observations["listener_0"][-3:] = 0

    heard, muted = _play(module, episodes), _play(module, episodes, mute)
    return {
        "final distance to the goal": np.sqrt(-heard[1]).mean(),
        "final distance, speaker muted": np.sqrt(-muted[1]).mean(),
        "return": heard[0],
        "return, speaker muted": muted[0],
    }


def _play(module, episodes, change=lambda observations: None):
    """The mean return, and each episode's last reward. Both are averaged over the agents."""
    env, returns, last = pkgutil.resolve_name(module.hparams.env)(), [], []
    for seed in range(FIRST_SEED, FIRST_SEED + episodes):
        (observations, _), total = env.reset(seed=seed), 0.0
        while env.agents:
            change(observations)
            actions = {a: module.predict(observations[a], agent=a)[0] for a in env.agents}
            observations, rewards, *_ = env.step(actions)
            total += statistics.fmean(rewards.values())
        returns.append(total)
        last.append(statistics.fmean(rewards.values()))
    return statistics.fmean(returns), np.array(last)


def optimal_return(env_id):
    """The best expected return within the time limit, by dynamic programming on the model."""
    env = gymnasium.make(env_id)
    model, values = env.unwrapped.P, np.zeros(env.observation_space.n)
    for _ in range(env.spec.max_episode_steps or 1000):
        values = np.array(
            [
                max(
                    sum(p * (r + values[s] * (not end)) for p, s, r, end in a)
                    for a in model[state].values()
                )
                for state in range(len(values))
            ]
        )
    return values @ env.unwrapped.initial_state_distrib


def return_and_cost(module, episodes):
    # A run with constraints has judged itself on the episodes of its own seed.
    found = module.evaluate(episodes, seed=FIRST_SEED + module.live_run.state.seed)
    (cost,) = found.costs.values()
    return {"return": found.mean_return, "cost": cost}


def best_return_and_cost(module, episodes):
    """The same for the run's `best.ckpt`, which the runner loads for this measure."""
    return return_and_cost(module, episodes)


def return_and_action_rate(module, episodes):
    found = module.evaluate(episodes, seed=FIRST_SEED)
    return {"return": found.mean_return, "action rate": found.action_rate}


def gain(module, episodes):
    return {"gain, of 66": module.evaluate(episodes).info["gain"]}


def steps_taken(module, episodes):
    """For a run that stops at its target."""
    return {"steps": module.env_steps} | mean_return(module, episodes)


def _beside(module, episodes, rule, sizes):
    scores = {}
    for name, kwargs in sizes.items():
        other = copy.copy(module.live_run)
        other.settings = module.settings.changed(
            {"evaluation": {"kwargs": kwargs, "n_episodes": episodes}}
        )
        evaluator = PolicyEvaluator(other)
        scores[f"return{name}"] = evaluator.evaluate(
            [module.policy], None, None, None, None
        ).mean_return
        scores[f"the rule's{name}"] = evaluator.score_rule(rule).mean_return
    return scores


def beside_tardiness_rule(module, episodes):
    def rule(jobs):
        return brought.apparent_tardiness_cost(jobs[jobs.any(1)])

    return _beside(module, episodes, rule, {"": {}, ", 60 jobs": {"fewest": 60, "most": 60}})


def beside_nearest_neighbour(module, episodes):
    return _beside(module, episodes, brought.nearest_neighbour, {"": {}})


def beside_greedy_rule(module, episodes):
    return _beside(
        module, episodes, brought.fewest_quarrels, {"": {}, ", 60 nodes": {"people": 60}}
    )


def against_the_script(module, episodes):
    """Both players are deterministic, so there is one game. Search finds its best outcome."""
    ((scripted, _),) = module.settings.agents.fixed.items()
    env = pkgutil.resolve_name(module.hparams.env)()

    def best(moves):
        env.reset()
        waiting = list(moves)
        while not any(env.terminations.values()):
            seen = env.observe(env.agent_selection)
            if env.agent_selection != scripted and not waiting:
                return max(best([*moves, move]) for move in np.flatnonzero(seen["action_mask"]))
            env.step(
                brought.win_or_block(seen) if env.agent_selection == scripted else waiting.pop(0)
            )
        return -env.rewards[scripted]

    return mean_return(module, episodes) | {"the best possible": best([])}

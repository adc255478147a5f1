"""Sets up rsl_rl, the peer for robot simulators: pip install rsl-rl-lib."""


def make_runner(env, hidden_sizes, device="cpu", compile_mode=None, **algorithm):
    """Return rsl_rl's runner with its usual recipe, and with observations normalised like ours."""
    from rsl_rl.runners import OnPolicyRunner

    network = {"class_name": "MLPModel", "hidden_dims": hidden_sizes, "obs_normalization": True}
    gaussian = {"class_name": "GaussianDistribution", "init_std": 1.0}
    config = {
        "num_steps_per_env": 24,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": network | {"distribution_cfg": gaussian},
        "critic": dict(network),
        "algorithm": {"class_name": "PPO", **algorithm},
        "torch_compile_mode": compile_mode,
    }
    return OnPolicyRunner(env, config, device=device)

"""The parts that `tune` and `compare` share: configs, runs, scores and studies."""

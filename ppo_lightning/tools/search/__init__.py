"""The parts that `tune` and `compare` are built from: configs, runs, scores and studies."""

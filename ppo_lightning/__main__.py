"""Runs the `ppo-lightning` command for `python -m ppo_lightning`."""

from ppo_lightning.cli import main

if __name__ == "__main__":
    main()

"""The PPO update, which turns a rollout into new weights. It does not depend on Lightning."""

"""From a rollout to new weights, with no knowledge of Lightning."""

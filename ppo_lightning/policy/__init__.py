"""The policy: the networks, statistics and distributions that turn observations into actions."""

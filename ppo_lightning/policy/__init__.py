"""One object from raw observation to valid action."""

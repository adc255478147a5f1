"""Makes and steps environments, and converts their values to and from flat arrays."""

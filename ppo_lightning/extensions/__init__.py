"""Optional parts of training: exploration, constraints, behaviour cloning and warm starts."""

"""A reward bonus for novel states, with goal shaping where rewards are rare."""

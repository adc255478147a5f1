"""Steps environments in this process, in subprocesses, or as one batch."""

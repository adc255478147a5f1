"""All that is read or written: checkpoints, exports, imports, videos and a run's record."""

"""What users call: the pool, its lanes, groups, streams and `run`."""

"""Runs a pool's jobs on every core.

In the parent, each of `api`, `process_set`, `process` and `call` uses those after it. `child` is
all that runs in a child. Both sides use `transport` for messages, `pickling` for what those carry,
and `errors` and `logs`.
"""

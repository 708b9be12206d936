"""A job's life, from admission to settling. Start with `worker` and `dispatcher`.

`pool.PoolCore` holds every part, and each reaches the others through it.
"""

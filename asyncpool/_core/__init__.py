"""A job's life, from admission to settling. Start with `worker` and `dispatcher`.

Each part is given the collaborators that it needs. `Pool._assemble` makes them, in order.
"""

"""A fault harness: keeps a lane full while things break, then accounts for every accepted job.

`run` is the plot, and each `*_store` is all that knows its store. Only child processes import
asyncpool (`app`, `producer`, `reader`). The lanes that have rules are in `rules`.
"""

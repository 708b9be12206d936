"""A fault harness: keeps a lane full while things break, then accounts for every accepted job.

`run` is the plot, and each `*_store` is all that knows its store. Only child processes import
asyncpool (`app`, `producer`, `reader`), so they can run the released code instead. What that code
lacks is in `rules`.
"""

"""A fault harness: keeps a lane full while things break, then accounts for every accepted job.

`run` is the plot, and `nats_store` is all that knows the store. Only child processes import
asyncpool (`app`, `producer`, `reader`), so they can run the released code instead.
"""

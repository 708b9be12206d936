"""Lends expensive things to jobs.

`pool` is public, `closing` ends it, `stock` lends, and a `keeper` holds one resource.
"""

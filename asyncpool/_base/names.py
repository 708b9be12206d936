"""What a user's function is called in logs, errors and metrics."""

from functools import partial


def name_of(fn: object) -> str:
    """Never the repr, which could show a partial's arguments."""
    name = getattr(fn, "__qualname__", None)
    if name and isinstance(name, str):
        return name
    return name_of(fn.func) if isinstance(fn, partial) else type(fn).__qualname__

"""Attempts that a durable job made before it reached this process's pool."""

from contextvars import ContextVar
from typing import Final

# A `Job`, and how many to add to its `attempts` as seen from inside it.
EARLIER_ATTEMPTS: Final[ContextVar[tuple[object, int]]] = ContextVar(
    "asyncpool.earlier_attempts", default=(None, 0)
)

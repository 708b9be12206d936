"""What a durable job tells the pool of the process that runs it."""

from contextvars import ContextVar
from typing import Final

# A `Job`, and how many to add to its `attempts` as seen from inside it.
EARLIER_ATTEMPTS: Final[ContextVar[tuple[object, int]]] = ContextVar(
    "asyncpool.earlier_attempts", default=(None, 0)
)
# A `Job` that another worker will run again, so that it must not end before its threads have.
HANDED_BACK_IF_CANCELLED: Final[ContextVar[object]] = ContextVar(
    "asyncpool.handed_back_if_cancelled", default=None
)

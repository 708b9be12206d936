"""What a durable job tells the pool of the process that runs it."""

from contextvars import ContextVar
from typing import Final

from asyncpool._base.loans import Loans

# A `Job`, and how many to add to its `attempts` as seen from inside it.
EARLIER_ATTEMPTS: Final[ContextVar[tuple[object, int]]] = ContextVar(
    "asyncpool.earlier_attempts", default=(None, 0)
)
# A `Job` that another worker will run again, so that it must not end before its threads have.
HANDED_BACK_IF_CANCELLED: Final[ContextVar[object]] = ContextVar(
    "asyncpool.handed_back_if_cancelled", default=None
)
# A `Job` that keeps its timeout itself, and what stops that clock.
OWN_TIMEOUT: Final[ContextVar[tuple[object, Loans | None]]] = ContextVar(
    "asyncpool.own_timeout", default=(None, None)
)

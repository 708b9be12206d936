"""How a durable worker learns of the threads that go on after a task of its pool has ended."""

from asyncio import Future
from contextvars import ContextVar
from typing import Any, Final

# The outcome of each thread that this context leaves behind is added to the list.
STRAGGLERS: Final[ContextVar[list[Future[Any]] | None]] = ContextVar(
    "asyncpool.stragglers", default=None
)

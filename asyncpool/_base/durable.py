"""What a durable job and the pool that runs one attempt of it tell each other."""

from abc import ABC, abstractmethod
from asyncio import Future
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Final

# Of the durable job that this code runs in, for logs and spans.
JOB_ID: Final[ContextVar[str | None]] = ContextVar("asyncpool.job_id", default=None)
# If a worker sets it, a task's threads and processes call `around(fn, *args, **kwargs)` for `fn`.
AROUND_BLOCKING: Final[ContextVar[Callable[..., Any] | None]] = ContextVar(
    "asyncpool.around_blocking", default=None
)
# Inside a step. A thread's call that is cancelled tells it the function and its coming outcome.
STEP: Final[ContextVar[Callable[[object, Future[Any]], None] | None]] = ContextVar(
    "asyncpool.step", default=None
)


class DurableCall(ABC):
    """One attempt of a job that is kept elsewhere. A pool knows it by a method that is submitted.

    The pool decides whether the job is to be retried, but leaves the waiting to its worker.
    """

    __slots__ = (
        *("id", "function", "earlier_attempts", "wait"),
        *("is_interrupted", "retry_in", "threads"),
    )

    id: str
    function: Callable[..., Any]  # which that method calls
    earlier_attempts: int
    wait: float  # seconds for which it had been ready
    # The pool sets these. Of each thread left behind: its outcome, and whether that is the job's.
    is_interrupted: bool
    retry_in: float | None
    threads: tuple[tuple[Future[Any], bool], ...]

    @abstractmethod
    def set_cost(self, cost: float) -> None:
        """From any thread. It raises if the store's rates cannot be corrected so."""

    @abstractmethod
    def pause(self, seconds: float) -> None:
        """Pause its key or its lane as it ends. Raises `TypeError` if the store cannot."""


class NotRetried(Exception):
    """An error that a retry would only repeat, side effects and all."""


def durable_call_of(fn: object) -> DurableCall | None:
    owner = getattr(fn, "__self__", None)
    return owner if isinstance(owner, DurableCall) else None

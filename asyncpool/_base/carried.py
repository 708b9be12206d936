"""What a durable job and the pool that runs one attempt of it tell each other."""

from asyncio import Future
from contextvars import ContextVar
from functools import partial
from typing import Any, Final

# Of the durable job that this code runs in, for logs and spans.
JOB_ID: Final[ContextVar[str | None]] = ContextVar("asyncpool.job_id", default=None)


class CarriedCall(partial[Any]):
    """A job's function, for `options(...).submit`."""

    earlier_attempts: int  # made elsewhere. They count as the job's own.
    # The pool adds each that the job leaves behind: its outcome, and whether that is the job's.
    threads: list[tuple[Future[Any], bool]]

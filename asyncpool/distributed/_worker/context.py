"""What a task can ask about its own job."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec

from asyncpool._base.carried import JOB_ID
from asyncpool.distributed._client.cluster import Cluster
from asyncpool.distributed.codec import UNFIT

MAX_REPORT: Final = 16 * 1024


@dataclass(slots=True)
class RunningJob:
    """From `app.current_job()`. `attempt` counts from 1, and `cluster` submits further jobs."""

    id: str
    attempt: int
    cluster: Cluster
    _note: Callable[[Any], Awaitable[None]] = field(repr=False)
    _size_limit: int = field(repr=False)

    async def report(self, progress: object) -> None:
        """Make a small JSON value the `progress` of the job's status.

        It waits a few seconds at most for a store that is out of reach, and then goes on.
        """
        try:
            data = msgspec.json.encode(progress)
        except UNFIT as error:
            raise TypeError(f"progress must be a JSON value: {error}") from None
        if len(data) > (limit := min(MAX_REPORT, self._size_limit // 8)):
            raise ValueError(f"progress takes {len(data):,} bytes, and the limit is {limit:,}")
        await self._note(msgspec.json.decode(data))


CURRENT_JOB: Final[ContextVar[RunningJob | None]] = ContextVar("asyncpool.durable", default=None)


def name_in_logs(job_id: str) -> None:
    import structlog.contextvars  # late, as a process that only submits may never log

    JOB_ID.set(job_id)
    structlog.contextvars.bind_contextvars(job_id=job_id)

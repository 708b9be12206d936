"""What a task can ask about its own job."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec

from asyncpool._storage.codec import UNFIT, check_depth
from asyncpool.distributed._client.cluster import Cluster

MAX_REPORT: Final = 16 * 1024


@dataclass(slots=True)
class RunningJob:
    """From `app.current_job()`. `attempt` counts from 1, and `cluster` submits further jobs."""

    id: str
    attempt: int
    cluster: Cluster
    _save: Callable[[Any], Awaitable[None]] = field(repr=False)
    _size_limit: int = field(repr=False)

    async def report(self, progress: object) -> None:
        """Make a small JSON value the `progress` of the job's status.

        It waits a few seconds at most for a store that is out of reach, and then goes on.
        If this is cancelled, the report may or may not be stored.
        """
        try:
            data = msgspec.json.encode(progress)
        except UNFIT as error:
            raise TypeError(f"progress must be a JSON value: {error}") from None
        if len(data) > (limit := min(MAX_REPORT, self._size_limit // 8)):
            raise ValueError(f"progress takes {len(data):,} bytes, and the limit is {limit:,}")
        await self._save(msgspec.json.decode(check_depth(data)))

"""The jobs that one attempt submits to its own lane, which its kin may have filled for good."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from asyncpool._base.waiting import Signal
from asyncpool.distributed.errors import JobNotFound


class Children:
    """The first `queue_size` need no room, as in a pool. Later ones can take an earlier one's."""

    def __init__(self, queue_size: int) -> None:
        self._passes = queue_size
        self._handles: deque[str] = deque(maxlen=queue_size)
        self._added = Signal()
        self._line = asyncio.Lock()

    def take_a_pass(self) -> bool:
        self._passes -= 1
        return self._passes >= 0

    def add(self, handle: str) -> None:
        self._handles.append(handle)
        self._added.notify()

    async def one_has_ended(self, wait_for: Callable[[str], Awaitable[object]]) -> None:
        async with self._line:
            while not self._handles:
                await self._added.wait()
            with suppress(JobNotFound):
                await wait_for(self._handles[0])
            self._handles.popleft()

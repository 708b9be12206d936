"""The durable task that is calling the client, if any. It gives up its worker while it waits."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    contextmanager,
    nullcontext,
    suppress,
)
from contextvars import ContextVar
from functools import partial
from typing import Final, NamedTuple, Protocol

from asyncpool._base.cpython import running_loop
from asyncpool._base.waiting import Notifier
from asyncpool.distributed._store.interface import NewJob, Store
from asyncpool.distributed.errors import JobNotFound


class Children:
    """The jobs that one attempt submits to its own lane, which its kin may have filled for good.

    The first `queue_size` need no room, as in a pool. Later ones can take an earlier one's.
    """

    def __init__(self, queue_size: int) -> None:
        self._passes = queue_size
        self._handles: deque[str] = deque(maxlen=queue_size)
        self._added = Notifier()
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


class Caller(Protocol):
    @property
    def app_name(self) -> str: ...

    @property
    def handle(self) -> str: ...

    @property
    def lane(self) -> str: ...

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The loop that it runs on, or None once it has ended."""

    @property
    def holds_up_others(self) -> bool:
        """Whether later jobs of its key or its `unique` value wait for it to end."""

    def children_in(self, lane: str) -> Children | None:
        """None unless that is the task's own lane, and submitters wait there."""

    def waiting(self, awaited: str | None) -> AbstractAsyncContextManager[None]:
        """Around a wait for the job with that handle, or else for room."""

    def busy(self) -> AbstractContextManager[None]:
        """Around a call that must not be cut off because another branch sleeps or receives."""


CALLER: Final[ContextVar[Caller | None]] = ContextVar("asyncpool.durable", default=None)


class FromTask(NamedTuple):
    """The store, for a task that submits: it may pass the bound, or give up its worker."""

    caller: Caller
    app_name: str
    store: Store

    @property
    def size_limit(self) -> int:
        return self.store.size_limit

    async def now(self) -> float:
        return await self.store.now()

    async def submit(self, job: NewJob) -> None:
        is_kin = job.needs_room and self.caller.app_name == self.app_name
        children = self.caller.children_in(job.lane) if is_kin else None
        if children is not None and job.is_ordered and self.caller.holds_up_others:
            job.needs_room, children = False, None  # none of its key can end before the task does
        if children is not None:
            job.needs_room = not children.take_a_pass()
            job.instead_of_room = partial(children.one_has_ended, self._wait_for)
        async with self.caller.waiting(None):
            await self.store.submit(job)
        if children is not None:
            children.add(job.handle)

    async def _wait_for(self, handle: str) -> None:
        async with while_waiting(handle):
            await self.store.result(handle, False)


def calling_task() -> Caller | None:
    """The task that this code runs in, if that is on this loop."""
    caller = CALLER.get()
    return caller if caller is not None and caller.loop is asyncio.get_running_loop() else None


def while_waiting(awaited: str | None) -> AbstractAsyncContextManager[None]:
    caller = calling_task()
    return nullcontext() if caller is None else caller.waiting(awaited)


def while_busy() -> AbstractContextManager[None]:
    caller = calling_task()
    return nullcontext() if caller is None else caller.busy()


@contextmanager
def while_blocked(awaited: str | None) -> Iterator[None]:
    """`while_waiting`, around a blocking call in one of a task's threads."""

    async def stand_in(caller: Caller) -> None:
        async with caller.waiting(awaited):
            await asyncio.shield(asyncio.wrap_future(returned))

    caller = CALLER.get()
    if caller is None or (loop := caller.loop) is None or loop is running_loop():
        yield
        return
    returned: Future[None] = Future()
    standing_in = asyncio.run_coroutine_threadsafe(stand_in(caller), loop)
    try:
        yield
    finally:
        returned.set_result(None)
        while not (loop.is_closed() or standing_in.done() or caller.loop is None):
            wait([standing_in], 1)

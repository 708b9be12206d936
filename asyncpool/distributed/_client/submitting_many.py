"""The one way from a call of `submit_many` to a stored batch."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Hashable, Mapping
from contextlib import aclosing, closing
from datetime import datetime, timedelta
from hashlib import blake2s
from typing import Any, Final, TypedDict

from asyncpool import Retry, batched
from asyncpool._base.functions import Spellings, check_not_declared
from asyncpool._base.iterables import as_input, each_of
from asyncpool._base.log import note_item
from asyncpool._journal.identity import Unidentifiable, identity_of
from asyncpool._journal.repeats import Repeats
from asyncpool.distributed import format
from asyncpool.distributed._client.caller import CALLER, while_waiting
from asyncpool.distributed._client.job import check_id
from asyncpool.distributed._client.options import check_options, refuse_unknown
from asyncpool.distributed._client.submitting import make_job, submit
from asyncpool.distributed._store.interface import BatchWriter, NewJob
from asyncpool.distributed.tasks import Task, TaskRegistry

MOST_JOBS: Final = 1000  # in one chunk
JOBS_IN_A_TURN: Final = 100  # of the loop
MOST_BYTES: Final = 1024 * 1024
LONGEST_HELD: Final = 0.1  # seconds that an item of a slow async input waits for its chunk

Span = float | timedelta | None


class BatchOptions(TypedDict, total=False):
    """The options of `Cluster.submit_many`. Those of the jobs may be functions of the item."""

    id: str | None
    then: Callable[[str], Awaitable[object]] | None
    connection: Any
    retry: Retry | None
    lane: str | Callable[[Any], str] | None
    timeout: Span | Callable[[Any], Span]
    delay: Span | Callable[[Any], Span]
    at: datetime | Callable[[Any], datetime] | None
    expires: Span | Callable[[Any], Span]
    deadline: Span | Callable[[Any], Span]
    cost: float | Callable[[Any], float]
    priority: float | Callable[[Any], float]
    key: Hashable | Callable[[Any], Hashable]


_IN_THE_ITEM: Final = "a batch passes its task only the item, so put {0} in that"
_SPELLINGS: Final = Spellings(BatchOptions.__annotations__, _IN_THE_ITEM, _IN_THE_ITEM)


class BatchSubmit:
    """It is also the `Destination` of each item's submit, which it holds until a chunk is full."""

    def __init__(self, app: TaskRegistry, fn: Callable[..., Any], given: Mapping[str, Any]) -> None:
        for name in given:
            refuse_unknown(name, BatchOptions.__annotations__)
        self._app, self._task, options = app, app.task_for(fn), dict(given)
        check_not_declared(fn, 1, options, _SPELLINGS)
        chosen, then = options.pop("id", None), options.pop("then", None)
        self.id = format.new_handle() if chosen is None else check_id(chosen)
        self._may_resume = chosen is not None
        self._then: Task | None = None if then is None else app.task_for(then)
        if self._then is not None:
            self._then.parameters.encode((self.id,), {})
            app.lane_named(self._then.lane)
        # One chunk is stored while the next is read, but the input may need a caller's connection.
        self._overlaps = options.pop("connection", None) is None
        self._storing: asyncio.Task[None] | None = None
        self._computed = {name: x for name, x in options.items() if callable(x) and name != "retry"}
        self._given = {name: x for name, x in options.items() if name not in self._computed}
        self._options = check_options(app, self._given)
        self._chunk: list[NewJob] = []
        self._bytes = self._position = 0
        self._now: float | None = None

    async def run(self, writer: BatchWriter, items: Any, is_blocking: bool) -> None:
        """If it `is_blocking` it never suspends, and reads the items in the caller's thread."""
        if isinstance(source := as_input(items), AsyncIterable) and is_blocking:
            raise TypeError("these items are async: submit them through app.connect()")
        self._writer, self.size_limit = writer, writer.size_limit
        self._overlaps &= not is_blocking
        self._token = await writer.open(self.id)
        try:
            with closing(Repeats()) as self._repeats:
                await self._add_all(source)
            await writer.close(await self._job_to_follow())
        except Exception as error:
            error.add_note(f"while submitting batch {self.id!r}, whose stored jobs stay")
            raise

    async def now(self) -> float:
        """Once for each chunk, as it may take a round trip."""
        self._now = self._now or await self._writer.now()
        return self._now

    async def submit(self, job: NewJob) -> None:
        job.position, self._position = self._position, self._position + 1
        self._chunk.append(job)
        self._bytes += len(job.data)

    async def _job_to_follow(self) -> NewJob | None:
        if self._then is None:
            return None
        options = {"expires": None, "deadline": None}  # which would count from now
        return await make_job(
            self._app, self, self._then, (self.id,), {}, options, format.new_handle()
        )

    async def _add_all(self, source: Any) -> None:
        try:
            try:
                if isinstance(source, AsyncIterable) and self._overlaps:
                    async with aclosing(batched(source, MOST_JOBS, timeout=LONGEST_HELD)) as groups:
                        async for group in groups:
                            await self._add_each(each_of(iter(group)))
                            await self._store()
                            await self._until_stored()
                else:
                    await self._add_each(each_of(source))
            except Exception:
                await self._store()  # the items before the bad one
                await self._until_stored()
                raise
            await self._store()
            await self._until_stored()
        finally:
            if (storing := self._storing) is not None:
                storing.cancel()
                await asyncio.gather(storing, return_exceptions=True)

    async def _add_each(self, items: AsyncGenerator[Any, None]) -> None:
        async with aclosing(items):
            async for item in items:
                options, given = self._options, self._given
                try:
                    if self._computed:
                        own = {name: compute(item) for name, compute in self._computed.items()}
                        options, given = options | check_options(self._app, own), given | own
                    handle = self._handle_for(item)
                    await submit(self._app, self, self._task, (item,), {}, options, given, handle)
                except Exception as error:
                    note_item(error, item)
                    raise
                if len(self._chunk) == MOST_JOBS or self._bytes > MOST_BYTES:
                    await self._store()
                elif self._overlaps and len(self._chunk) % JOBS_IN_A_TURN == 0:
                    await asyncio.sleep(0)

    def _handle_for(self, item: object) -> str:
        """The same for the same item of the same batch. It begins with the batch's time."""
        if not self._may_resume:
            return f"{self._token[:22]}{self._position:010x}"
        try:
            identity = identity_of((self._task.name, item))
        except Unidentifiable as what:
            raise TypeError(f"a batch with an id cannot know an item that holds {what}") from None
        text = b"%s%s%d" % (self._token.encode(), identity, self._repeats.count(identity))
        return self._token[:12] + blake2s(text, digest_size=10).hexdigest()

    async def _store(self) -> None:
        chunk, self._chunk, self._bytes, self._now = self._chunk, [], 0, None
        await self._until_stored()
        if chunk:
            caller = CALLER.get()
            own_lane = caller.lane if caller and caller.app_name == self._app.name else None
            adding = self._writer.add(chunk, own_lane)
            if self._overlaps:
                self._storing = asyncio.create_task(adding)
                await asyncio.sleep(0)
            else:
                await adding

    async def _until_stored(self) -> None:
        if (storing := self._storing) is not None:
            try:
                async with while_waiting(None):
                    await storing
            finally:
                self._storing = None if storing.done() else storing

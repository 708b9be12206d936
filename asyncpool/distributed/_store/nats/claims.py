"""The jobs that one worker process holds: their leases, and the recording of their outcomes."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from nats.aio.msg import Msg

from asyncpool._base.nobody import nobody
from asyncpool.distributed import format
from asyncpool.distributed._store.nats.api import JetStream, StoreFull
from asyncpool.distributed._store.nats.connection import Connection
from asyncpool.distributed._store.nats.failed import FailedJobs
from asyncpool.distributed._store.nats.fetching import hand_back
from asyncpool.distributed._store.nats.jobs import COPY, Jobs, seconds_until_due
from asyncpool.distributed._store.nats.names import Stream, handle_in
from asyncpool.distributed._store.nats.outcomes import Outcome, Outcomes
from asyncpool.distributed._store.nats.records import ProgressNotes, Results

# An ack removes whatever has its number, and a stream that is made anew uses numbers again.
CHECK_NUMBER_AFTER: Final = 1.0
# A job's cancellation can overtake its delivery, by this many seconds.
REMEMBER_CANCELS_FOR: Final = 10.0


@dataclass
class Claims:
    connection: Connection
    js: JetStream
    jobs: Jobs
    results: Results
    notes: ProgressNotes
    failed: FailedJobs
    outcomes: Outcomes
    held: dict[str, NatsClaim] = field(default_factory=dict)  # by handle; these get heartbeats
    cancelled: set[str] = field(default_factory=set)

    async def take(self, lane: str, stream: Stream, message: Msg, due: bool) -> NatsClaim | None:
        """None if this process has that job already."""
        claim = NatsClaim(self, lane, stream, message, due)
        first = self.held.setdefault(claim.handle, claim)
        if first is claim:
            return claim
        if (first.stream, first.seq) == (claim.stream, claim.seq):
            first.ack_subject = claim.ack_subject  # its lease ran out while the server was away
        else:
            await hand_back(self.connection, claim.ack_subject, 1)  # a copy, or `failed --retry`
        return None

    async def renew(self, streams: set[Stream]) -> None:
        for claim in list(self.held.values()):
            if claim.stream in streams and self.held.get(claim.handle) is claim:
                await self.connection.send(claim.ack_subject, b"+WPI")

    def call_off(self, handle: str) -> None:
        self.cancelled.add(handle)
        asyncio.get_running_loop().call_later(REMEMBER_CANCELS_FOR, self.cancelled.discard, handle)
        if (claim := self.held.get(handle)) is not None:
            claim.on_called_off()

    async def call_off_the_ended(self) -> None:
        """For when a cancellation may have been missed."""
        for handle in list(self.held):
            if await self.results.read(handle) is not None:
                self.call_off(handle)

    def count_running(self) -> Counter[str]:
        return Counter(claim.lane for claim in self.held.values() if claim.is_running)

    async def hand_back_all(self) -> None:
        for claim in list(self.held.values()):
            await claim.hand_back(0)


class NatsClaim:
    holds_a_key = False
    priority = 0

    def __init__(self, claims: Claims, lane: str, stream: Stream, message: Msg, due: bool) -> None:
        self.handle = handle_in(message.subject)
        self.lane = lane
        self.data = message.data
        self.progress = format.Progress(1)
        self.starts_at = 0.0
        self.is_running = False
        self.on_called_off: Callable[[], None] = nobody
        self.stream = stream
        self.seq: int = message.metadata.sequence.stream
        self.ack_subject = message.reply
        self.arrived_at = asyncio.get_running_loop().time()
        self._claims = claims
        self._subject = message.subject
        self._stored_at = message.metadata.timestamp
        self._deliveries: int = message.metadata.num_delivered
        self._is_copy = due or COPY in (message.headers or ())
        self._note_seq = 0
        self._has_outcome = False

    @property
    def ready_at(self) -> float:
        return max(self._stored_at.timestamp(), self.progress.due_at or 0)

    @property
    def unexplained(self) -> bool:
        return self._deliveries > 1 + self.progress.attempts

    @property
    def may_have_started(self) -> bool:
        return self._deliveries > 1 or self._is_copy

    async def open(self) -> bool:
        claims = self._claims
        if self.may_have_started or self.handle in claims.cancelled:
            result = await claims.results.read(self.handle)
            self.progress, self._note_seq = await claims.notes.read(self.handle)
            if result is not None:
                await self._record(partial(self._conclude, result), len(result))
                return False
        if not self._is_copy and (wait := seconds_until_due(self.data)) > 0:
            try:  # format 1 kept delayed jobs in the lane
                await claims.jobs.copy(self.lane, self.handle, self.data, self.stream, self.seq)
                await self._ack()
            except StoreFull:
                await self.release(wait)
            return False
        return True

    async def note(self, progress: format.Progress) -> None:
        with suppress(StoreFull):
            self._note_seq = await self._claims.notes.write(self.handle, self.lane, progress)

    async def lend_key(self, handle: str) -> None:
        """This store has no keys."""

    async def finish(self, result: bytes, outcome: format.Outcome) -> None:
        async def save() -> None:
            await self._conclude(await self._claims.results.create(self.handle, result))

        # A failure needs the job's message kept too, so removing the job makes no room for it.
        makes_room = len(result) <= len(self.data) and outcome != "failed"
        await self._record(save, len(result), self._ack if makes_room else None)

    async def retry(self, progress: format.Progress, wait: float) -> None:
        loop = asyncio.get_running_loop()
        due_at = loop.time() + wait

        async def save() -> None:
            await self._claims.notes.write(self.handle, self.lane, progress)
            await self.hand_back(due_at - loop.time())

        await self._record(save, 0)

    async def release(self, wait: float = 0) -> None:
        if not self._has_outcome:
            await self.hand_back(wait)

    async def hand_back(self, wait: float) -> None:
        if self._let_go():
            await hand_back(self._claims.connection, self.ack_subject, wait)

    def _let_go(self) -> bool:
        """Stop the heartbeats. One sent after a delayed nak would make the delay a whole lease."""
        if is_held := self._claims.held.get(self.handle) is self:
            del self._claims.held[self.handle]
        return is_held

    async def _record(
        self,
        save: Callable[[], Awaitable[None]],
        size: int,
        remove_job: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        outcome = Outcome(self.handle, size, len(self.data), save, remove_job, self.hand_back)
        await self._claims.outcomes.add(outcome)
        self._has_outcome = True

    async def _conclude(self, result: bytes) -> None:
        """Everything after the result is stored. A redelivery may do all of it again."""
        claims = self._claims
        await claims.failed.record(self.lane, self.handle, self.data, result)
        await claims.notes.delete(self.handle, self._note_seq)
        await self._ack()
        await claims.results.announce(self.handle, result)

    async def _ack(self) -> None:
        """If this is lost, the job is delivered again and its result is found."""
        claims, is_ours = self._claims, True
        age = asyncio.get_running_loop().time() - self.arrived_at
        if age > CHECK_NUMBER_AFTER or claims.connection.reconnected_at >= self.arrived_at:
            found = await claims.js.at(self.stream, self.seq, len(self.data))
            is_ours = found is None or found.subject == self._subject
        self._let_go()
        if is_ours:
            await claims.connection.send(self.ack_subject)

"""The jobs that one worker process holds: their leases, and the recording of their outcomes."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from nats.aio.msg import Msg

from asyncpool.distributed import wire
from asyncpool.distributed.jetstream.api import JetStream, StoreFull
from asyncpool.distributed.jetstream.connection import Connection
from asyncpool.distributed.jetstream.failed import FailedJobs
from asyncpool.distributed.jetstream.fetching import hand_back
from asyncpool.distributed.jetstream.jobs import COPY, Jobs
from asyncpool.distributed.jetstream.names import Stream, job_id_in
from asyncpool.distributed.jetstream.outcomes import Outcome, Outcomes
from asyncpool.distributed.jetstream.records import ProgressNotes, Results

# An ack removes whatever has its number, and a stream that is made anew uses numbers again.
CHECK_NUMBER_AFTER: Final = 1.0


@dataclass
class Claims:
    connection: Connection
    js: JetStream
    jobs: Jobs
    results: Results
    notes: ProgressNotes
    failed: FailedJobs
    outcomes: Outcomes
    held: dict[str, NatsClaim] = field(default_factory=dict)  # by job id; these get heartbeats

    async def take(self, lane: str, stream: Stream, message: Msg, due: bool) -> NatsClaim | None:
        """None if this process has that job already."""
        claim = NatsClaim(self, lane, stream, message, due)
        first = self.held.setdefault(claim.id, claim)
        if first is claim:
            return claim
        if (first.stream, first.seq) == (claim.stream, claim.seq):
            first.ack_subject = claim.ack_subject  # its lease ran out while the server was away
        else:
            await hand_back(self.connection, claim.ack_subject, 1)  # a copy, or `failed --retry`
        return None

    async def renew(self, streams: set[Stream]) -> None:
        for claim in list(self.held.values()):
            if claim.stream in streams and self.held.get(claim.id) is claim:
                await self.connection.send(claim.ack_subject, b"+WPI")

    async def hand_back_all(self) -> None:
        for claim in list(self.held.values()):
            await claim.hand_back(0)


class NatsClaim:
    def __init__(self, claims: Claims, lane: str, stream: Stream, message: Msg, due: bool) -> None:
        self.id = job_id_in(message.subject)
        self.lane = lane
        self.data = message.data
        self.progress = wire.Progress(1)
        self.stream = stream
        self.seq: int = message.metadata.sequence.stream
        self.ack_subject = message.reply
        self.arrived_at = asyncio.get_running_loop().time()
        self._claims = claims
        self._subject = message.subject
        self._deliveries: int = message.metadata.num_delivered
        self._is_copy = due or COPY in (message.headers or ())
        self._note_seq = 0
        self._has_outcome = False

    @property
    def unexplained(self) -> bool:
        return self._deliveries > 1 + self.progress.attempts

    async def open(self) -> bool:
        claims = self._claims
        if self._deliveries > 1 or self._is_copy:
            result = await claims.results.read(self.id)
            self.progress, self._note_seq = await claims.notes.read(self.id)
            if result is not None:
                await self._record(partial(self._conclude, result), len(result))
                return False
        if not self._is_copy and (wait := wire.seconds_until_due(self.data)) > 0:
            try:  # format 1 kept delayed jobs in the lane
                await claims.jobs.copy(self.lane, self.id, self.data, self.stream, self.seq)
                await self._ack()
            except StoreFull:
                await self.release(wait)
            return False
        return True

    async def note(self, progress: wire.Progress) -> None:
        with suppress(StoreFull):
            self._note_seq = await self._claims.notes.write(self.id, progress)

    async def finish(self, result: bytes) -> None:
        async def save() -> None:
            await self._conclude(await self._claims.results.create(self.id, result))

        # A failure needs the job's message kept too, so removing the job makes no room for it.
        makes_room = len(result) <= len(self.data) and wire.failure_in(result) is None
        await self._record(save, len(result), self._ack if makes_room else None)

    async def retry(self, progress: wire.Progress, wait: float) -> None:
        loop = asyncio.get_running_loop()
        due_at = loop.time() + wait

        async def save() -> None:
            await self._claims.notes.write(self.id, progress)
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
        if is_held := self._claims.held.get(self.id) is self:
            del self._claims.held[self.id]
        return is_held

    async def _record(
        self,
        save: Callable[[], Awaitable[None]],
        size: int,
        remove_job: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        outcome = Outcome(self.id, size, len(self.data), save, remove_job, self.hand_back)
        await self._claims.outcomes.add(outcome)
        self._has_outcome = True

    async def _conclude(self, result: bytes) -> None:
        """Everything after the result is stored. A redelivery may do all of it again."""
        claims = self._claims
        await claims.failed.record(self.lane, self.id, self.data, result)
        await claims.notes.delete(self.id, self._note_seq)
        await self._ack()
        await claims.results.announce(self.id, result)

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

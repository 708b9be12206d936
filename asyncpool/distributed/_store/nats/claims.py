"""The jobs that one worker process holds: their leases, their notes and their outcomes.

A server counts a job's deliveries, but cannot say why one came again. So a delivery that no failed
attempt explains is noted as a strike before the job runs. Only a crash leaves that note standing.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Final

from msgspec.structs import replace
from nats.aio.msg import Msg

from asyncpool.distributed import format
from asyncpool.distributed._store.interface import ClaimedJob, Completion, SessionListener
from asyncpool.distributed._store.nats.api import JetStream, StoreFull
from asyncpool.distributed._store.nats.connection import Connection
from asyncpool.distributed._store.nats.failed import FailedJobs
from asyncpool.distributed._store.nats.fetching import hand_back
from asyncpool.distributed._store.nats.jobs import COPY, Jobs
from asyncpool.distributed._store.nats.names import Stream, handle_in
from asyncpool.distributed._store.nats.outcomes import Outcome, Outcomes
from asyncpool.distributed._store.nats.records import ProgressNotes, Results
from asyncpool.distributed.errors import BrokerError

# An ack removes whatever has its number, and a stream that is made anew uses numbers again.
CHECK_NUMBER_AFTER: Final = 1.0
# A job's cancellation can overtake its delivery, by this many seconds.
REMEMBER_CANCELS_FOR: Final = 10.0
NOTE_PATIENCE: Final = 5.0


@dataclass
class Claims:
    connection: Connection
    js: JetStream
    jobs: Jobs
    results: Results
    notes: ProgressNotes
    failed: FailedJobs
    outcomes: Outcomes
    listener: SessionListener
    held: dict[str, Claim] = field(default_factory=dict)  # by handle; these get heartbeats
    cancelled: set[str] = field(default_factory=set)

    async def take(self, lane: str, stream: Stream, message: Msg, due: bool) -> Claim | None:
        """None if this process has that job already."""
        claim = Claim(self, lane, stream, message, due)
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

    def revoke(self, handle: str) -> None:
        self.cancelled.add(handle)
        asyncio.get_running_loop().call_later(REMEMBER_CANCELS_FOR, self.cancelled.discard, handle)
        if (claim := self.held.get(handle)) is not None:
            claim.is_revoked = True
            if claim.job is not None:
                self.listener.on_revoked(claim.job)

    async def revoke_the_ended(self) -> None:
        """For when a cancellation may have been missed."""
        for handle in list(self.held):
            if await self.results.read(handle) is not None:
                self.revoke(handle)

    def count_running(self) -> Counter[str]:
        return Counter(claim.lane for claim in self.held.values() if claim.is_running)

    async def hand_back_all(self) -> None:
        for claim in list(self.held.values()):
            await claim.hand_back(0)


class Claim:
    """One delivery. It is opened, marked, handed to the worker and completed, in that order."""

    def __init__(self, claims: Claims, lane: str, stream: Stream, message: Msg, due: bool) -> None:
        self.handle = handle_in(message.subject)
        self.lane = lane
        self.stream = stream
        self.seq: int = message.metadata.sequence.stream
        self.ack_subject = message.reply
        self.arrived_at = asyncio.get_running_loop().time()
        self.envelope = format.envelope_of(message.data)
        self.starts_at = 0.0  # its turn under the rates
        self.job: ClaimedJob | None = None  # while the worker has it
        self.was_handed_over = self.is_revoked = False
        self._claims = claims
        self._data = message.data
        self._subject = message.subject
        self._stored_at = message.metadata.timestamp
        self._deliveries: int = message.metadata.num_delivered
        self._is_copy = due or COPY in (message.headers or ())
        self._progress = format.NO_PROGRESS  # as it was found
        self._noted = format.NO_PROGRESS  # as it was last written
        self._note_seq = 0

    @property
    def is_running(self) -> bool:
        return self.was_handed_over and self.starts_at <= time.time()

    @property
    def is_late(self) -> bool:
        limit = format.gives_up_at(self.envelope, self._progress.has_started)
        return limit <= max(self.starts_at, time.time())

    @property
    def needs_opening(self) -> bool:
        return self._may_have_a_past or self.envelope.not_before is not None

    async def open(self) -> bool:
        """Read its progress. False if the job needs no run now, and has been dealt with."""
        claims = self._claims
        if self._may_have_a_past:
            result = await claims.results.read(self.handle)
            self._progress, self._note_seq = await claims.notes.read(self.handle)
            self._noted = self._progress
            if result is not None:
                self._record(partial(self._conclude, result), len(result), True)
                return False
        if not self._is_copy and (wait := (self.envelope.not_before or 0) - time.time()) > 0:
            try:  # format 1 kept delayed jobs in the lane
                await claims.jobs.copy(self.lane, self.handle, self._data, self.stream, self.seq)
                await self._ack()
            except StoreFull:
                self.release(wait)
            return False
        return True

    @property
    def needs_marking(self) -> bool:
        return self._is_unexplained or (self._has_time_limit and not self._progress.has_started)

    async def mark(self) -> None:
        """Note what must be known if the worker dies with this job."""
        if not self.is_late:
            await self._note(self._marked(self._progress))

    def hand_over(self) -> ClaimedJob:
        progress, self.was_handed_over = self._progress, True
        ready_at = max(self._stored_at.timestamp(), progress.due_at or 0)
        crashes = progress.strikes and progress.strikes + 1  # the first leaves no strike
        self.job = ClaimedJob(
            self.handle, self.lane, self._data, progress, ready_at, self, 0, crashes, self.starts_at
        )
        self.job.cost = self.envelope.cost
        return self.job

    async def save_progress(self, progress: format.Progress) -> None:
        if self.job is not None:
            await self._note(replace(self._marked(progress), unknown_since=None))

    def complete(self, completion: Completion) -> None:
        """Begin to store it. Only the first for each claim counts."""
        if self.job is None:
            return
        self.job = None
        if completion.result is not None:
            self._finish(completion.result, completion.outcome == "failed")
        elif completion.outcome in ("put_off", "snoozed"):
            self._put_off(completion.progress or self._progress, completion.wait)
        else:
            self.release(completion.wait, completion.progress)

    def release(self, wait: float = 0, progress: format.Progress | None = None) -> None:
        """Begin to hand the job back, without its marks."""
        progress = progress or self._progress
        if not self._has_time_limit:  # then `began` is not worth a write
            progress = replace(progress, began=self._progress.began)

        async def save() -> None:
            if progress != self._noted and not self.is_revoked:
                await self._note(progress)
            await self.hand_back(wait)

        self._record(save)

    async def hand_back(self, wait: float) -> None:
        if self._let_go():
            await hand_back(self._claims.connection, self.ack_subject, wait)

    @property
    def _may_have_a_past(self) -> bool:
        return self._deliveries > 1 or self._is_copy or self.handle in self._claims.cancelled

    @property
    def _is_unexplained(self) -> bool:
        return self._deliveries > 1 + self._progress.attempts + self._progress.snoozes

    @property
    def _has_time_limit(self) -> bool:
        return format.gives_up_at(self.envelope, has_started=False) < inf

    def _marked(self, progress: format.Progress) -> format.Progress:
        strikes = self._progress.strikes + self._is_unexplained
        return replace(progress, strikes=strikes, began=progress.began or self._has_time_limit)

    async def _note(self, progress: format.Progress) -> None:
        """A job runs, and is handed back, even if the store has no space or time for this."""
        self._noted = progress
        with suppress(TimeoutError, BrokerError):
            async with asyncio.timeout(NOTE_PATIENCE):
                self._note_seq = await self._claims.notes.write(self.handle, self.lane, progress)

    def _finish(self, result: bytes, has_failed: bool) -> None:
        async def save() -> None:
            await self._conclude(await self._claims.results.create(self.handle, result))

        # A failure keeps its job's message.
        self._record(save, len(result), len(result) <= len(self._data) and not has_failed)

    def _put_off(self, progress: format.Progress, wait: float) -> None:
        loop = asyncio.get_running_loop()
        due_at = loop.time() + wait

        async def save() -> None:
            await self._claims.notes.write(self.handle, self.lane, progress)
            await self.hand_back(due_at - loop.time())

        self._record(save)

    def _record(
        self, save: Callable[[], Awaitable[None]], size: int = 0, frees_space: bool = False
    ) -> None:
        size += len(self._data)
        self._claims.outcomes.add(Outcome(self.handle, size, frees_space, save, self.hand_back))

    async def _conclude(self, result: bytes) -> None:
        """Everything after the result is stored. A redelivery may do all of it again."""
        claims = self._claims
        await claims.failed.record(self.lane, self.handle, self._data, result)
        await claims.notes.delete(self.handle, self._note_seq)
        await self._ack()
        await claims.results.announce(self.handle, result)

    async def _ack(self) -> None:
        """If this is lost, the job is delivered again and its result is found."""
        claims, is_ours = self._claims, True
        age = asyncio.get_running_loop().time() - self.arrived_at
        if age > CHECK_NUMBER_AFTER or claims.connection.reconnected_at >= self.arrived_at:
            found = await claims.js.at(self.stream, self.seq, len(self._data))
            is_ours = found is None or found.subject == self._subject
        self._let_go()
        if is_ours:
            await claims.connection.send(self.ack_subject)

    def _let_go(self) -> bool:
        """Stop the heartbeats. One sent after a delayed nak would make the delay a whole lease."""
        if is_held := self._claims.held.get(self.handle) is self:
            del self._claims.held[self.handle]
        return is_held

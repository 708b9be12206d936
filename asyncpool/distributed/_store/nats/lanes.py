"""A worker's side of one lane: what to ask the server for and when, its rate, and its delays."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from math import inf
from typing import Final

from nats.aio.msg import Msg

from asyncpool import Rate
from asyncpool._base.log import log
from asyncpool.distributed._store.interface import ClaimedJob
from asyncpool.distributed._store.nats.api import StoreFull
from asyncpool.distributed._store.nats.claims import Claim, Claims
from asyncpool.distributed._store.nats.connection import Connection
from asyncpool.distributed._store.nats.fetching import MAX_BATCH, MakeFetcher, hand_back
from asyncpool.distributed._store.nats.jobs import Jobs, seconds_until_due
from asyncpool.distributed._store.nats.names import Stream, handle_in
from asyncpool.distributed._store.nats.pauses import Holds
from asyncpool.distributed._store.nats.records import Cells
from asyncpool.distributed._store.rates import LOOKAHEAD, RateState
from asyncpool.distributed._store.retries import RETRY_EVERY, LogOnce
from asyncpool.distributed.errors import BrokerError

# After an outage, other workers need a moment to renew the leases of the jobs that they hold.
SETTLE_AFTER_RECONNECT: Final = 1.0
POLL_EVERY: Final = 0.25  # nothing announces a retry that has fallen due
LINGER: Final = 0.02  # a job's announcement can outrun its storing
KEEP_SPARES_FOR: Final = 1.0
AFTER_AN_ERROR: Final = 5.0  # seconds until a job that could not be opened is delivered again
LONG_POLL: Final = 1.0  # for delayed jobs


class NatsLane:
    """Claims a lane's jobs in a task of its own, so that nobody has to wait out a slow server."""

    def __init__(
        self,
        lane: str,
        stream: Stream,
        claims: Claims,
        make_fetcher: MakeFetcher,
        rate: SharedRate | None,
    ) -> None:
        self.is_paused = False
        self.holds = Holds()
        self.task: asyncio.Task[None] | None = None  # until the worker has asked again after it
        self._lane = lane
        self._stream = stream
        self._connection = claims.connection
        self._claims = claims
        self._rate = rate
        self._warning = LogOnce("cannot keep the rate", lane=lane)
        self._fetcher = make_fetcher(stream, partial(self.offer, stream, due=False))
        self._arrived: deque[Claim] = deque()
        self._ready: deque[Claim] = deque()  # opened, booked and marked
        self._poll_at = -inf  # on the loop's clock
        self._was_empty = self._is_listening = self._was_announced = False
        self._is_missing_one = False  # a job was announced, and the next fetch did not find it

    def claim(self, count: int) -> asyncio.Task[None] | None:
        """Begin to make up to so many jobs ready for `hand_over`, if there may be any."""
        self._reap()
        if self._ready or self.ask_again_in() > 0:
            return None
        self.task = asyncio.create_task(self._claim(count))
        return self.task

    def hand_over(self, count: int) -> list[ClaimedJob]:
        """The jobs that are ready. The worker must have them before anything else runs."""
        self._reap()
        jobs: list[ClaimedJob] = []
        while self._ready and len(jobs) < count and not self._is_stopped:
            if (claim := self._ready.popleft()).is_revoked:
                claim.release()  # if it is delivered again, its result is found
            else:
                jobs.append(claim.hand_over())
        if self._is_missing_one and self.task is None and self._may_fetch():
            self.task = asyncio.create_task(self._fetch(1, LINGER))
        if self.task is not None:
            self.task.remove_done_callback(self._announce)
            self.task.add_done_callback(self._announce)
        return jobs

    def ask_again_in(self) -> float:
        if self._is_stopped or self.task is not None:
            return POLL_EVERY
        if self._ready:
            return 0
        if self._rate is not None and (closed_for := self._rate.closed_until - time.time()) > 0:
            return min(closed_for, POLL_EVERY)
        if self._arrived:
            return 0
        if not self._may_fetch():
            return POLL_EVERY
        return max(self._poll_at - asyncio.get_running_loop().time(), 0)

    def taken(self) -> list[int]:
        """The numbers in the lane's stream of the jobs that the worker has been given."""
        claims = self._claims.held.values()
        return [each.seq for each in claims if each.was_handed_over and each.stream == self._stream]

    async def offer(self, stream: Stream, message: Msg, due: bool) -> None:
        if claim := await self._claims.take(self._lane, stream, message, due):
            self._arrived.append(claim)
            if self.task is None:
                self._announce()

    def release_spares(self, older_than: float = KEEP_SPARES_FOR) -> None:
        """Hand back the jobs that came late, and that the worker has not been free for since."""
        too_old = asyncio.get_running_loop().time() - older_than
        for spares in self._arrived, self._ready:
            while spares and spares[0].arrived_at <= too_old:
                spares.popleft().release()

    @property
    def _is_stopped(self) -> bool:
        return self.is_paused or bool(self.holds)

    def _may_fetch(self) -> bool:
        settled_at = self._connection.reconnected_at + SETTLE_AFTER_RECONNECT
        is_settled = asyncio.get_running_loop().time() > settled_at
        return is_settled and self._connection.client.is_connected and not self._is_stopped

    def _reap(self) -> None:
        if (task := self.task) is not None and task.done():
            self.task = None
            task.result()

    def _announce(self, _: object = None) -> None:
        self._claims.listener.on_work(self._lane)

    async def _claim(self, count: int) -> None:
        if self._rate is None:
            claims = await self._next_open(count)
        else:
            claims = await self._next_booked(self._rate, count)
        if marking := [claim.mark() for claim in claims if claim.needs_marking]:
            await asyncio.gather(*marking)
        self._ready += claims

    async def _next_open(self, count: int) -> list[Claim]:
        if not self._arrived and self._may_fetch():
            await self._fetch(count)
        if self._is_stopped:  # what has just come goes back as spares
            return []
        claims = [self._arrived.popleft() for _ in range(min(count, len(self._arrived)))]
        if not (closed := [claim for claim in claims if claim.needs_opening]):
            return claims
        answers = await asyncio.gather(*map(self._open, closed))
        dealt_with = {claim for claim, runs in zip(closed, answers, strict=True) if not runs}
        return [claim for claim in claims if claim not in dealt_with]

    async def _open(self, claim: Claim) -> bool:
        try:
            return await claim.open()
        except BrokerError as error:
            if not self._connection.client.is_closed:
                log.error("cannot handle a job", job_id=claim.handle, error=str(error))
            claim.release(AFTER_AN_ERROR)
            return False

    async def _next_booked(self, rate: SharedRate, count: int) -> list[Claim]:
        """A job whose time is up will not run, and so costs nothing."""
        late: list[Claim] = []
        due: list[Claim] = []
        starts: list[float] = []
        try:
            if count := await rate.allowance(count):
                for claim in await self._next_open(count):
                    (late if claim.is_late else due).append(claim)
            if due:
                starts = await rate.book([claim.envelope.cost for claim in due])
            self._warning.reset()
        except BrokerError as error:
            self._connection.check_open()
            self._warning.log(error)
            rate.closed_until = time.time() + POLL_EVERY
        for claim, start in zip(due, starts, strict=False):
            claim.starts_at = start
        for claim in due[len(starts) :]:
            claim.release()
        return late + due[: len(starts)]

    async def _fetch(self, count: int, wait: float = 0) -> None:
        if self._was_empty and not self._is_listening:
            # For one message only: a busy lane would send us every job twice.
            self._is_listening = True
            listener = await self._connection.subscribe(self._stream.subject("*"), self._on_publish)
            await self._connection.unsubscribe(listener, after=1)
        was_announced, self._was_announced = self._was_announced, False
        self._was_empty = not await self._fetcher.fetch(count, wait)
        self._is_missing_one = was_announced and not (wait or self._arrived)
        if self._was_empty and self._is_listening:
            self._poll_at = asyncio.get_running_loop().time() + POLL_EVERY
        else:
            self._poll_at = -inf

    async def _on_publish(self, _: Msg) -> None:
        self._is_listening, self._was_announced, self._poll_at = False, True, -inf
        self._announce()


class SharedRate:
    """A lane's rate. A job's cost is known only once it is fetched, so its start is booked then."""

    def __init__(self, lane: str, rates: tuple[Rate, ...], cells: Cells) -> None:
        self.closed_until = -inf  # Unix time
        self._lane = lane
        self._rates = rates
        self._cells = cells
        self._usual_cost = 1.0
        self._unsaved: str | None = None  # a full store must drain too, at this process's pace

    async def allowance(self, count: int) -> int:
        """How many are worth fetching now."""
        pace, _ = await self._read()
        starts = self._plan(pace, [self._usual_cost] * count)
        self.closed_until = -inf if starts else pace.opens_at(0) - LOOKAHEAD / 2
        return len(starts)

    async def book(self, costs: Sequence[float]) -> list[float]:
        """When each may start. It leaves out those that another process has left no room for."""
        self._usual_cost = costs[-1]
        while True:
            pace, revision = await self._read()
            if not (starts := self._plan(pace, costs)):
                return starts
            try:
                if await self._cells.swap(self._lane, revision, pace.encode().encode()):
                    self._unsaved = None
                    return starts
            except StoreFull:
                self._unsaved = pace.encode()
                return starts

    async def _read(self) -> tuple[RateState, int]:
        stored, revision = await self._cells.read(self._lane)
        return RateState(self._rates, self._unsaved or stored, time.time()), revision

    def _plan(self, pace: RateState, costs: Sequence[float]) -> list[float]:
        """A costly job may get a time that is far off, so that cheap ones cannot starve it."""
        starts: list[float] = []
        now = time.time()
        for cost in costs:
            if max([pace.opens_at(0), *starts[-1:]]) > now + LOOKAHEAD:
                break
            starts.append(max(now, pace.opens_at(cost)))
            pace.take(cost, starts[-1])
        return starts


class Delays:
    """Moves a lane's delayed jobs into it as they fall due.

    They have a stream of their own. A worker sees each once as it arrives, and hands it back for
    the rest of its delay, so the timers are the server's and outlive every worker.
    """

    def __init__(
        self,
        lane: str,
        stream: Stream,
        connection: Connection,
        jobs: Jobs,
        make_fetcher: MakeFetcher,
        run_here: Callable[[Msg], Awaitable[None]],
        holds: Holds,
    ) -> None:
        self._lane = lane
        self._stream = stream
        self._connection = connection
        self._jobs = jobs
        self._run_here = run_here
        self._holds = holds
        self._arrived: list[Msg] = []
        self._fetcher = make_fetcher(stream, self._on_message)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            began = loop.time()
            may_be_more = await self._fetcher.fetch(MAX_BATCH, LONG_POLL)
            arrived, self._arrived = self._arrived, []
            due = []
            for message in arrived:
                if (wait := seconds_until_due(message.data)) > 0:
                    await hand_back(self._connection, message.reply, wait)
                elif self._holds:
                    await hand_back(self._connection, message.reply, LONG_POLL)
                else:
                    due.append(message)
            promoted = await asyncio.gather(*map(self._promote, due))
            if not (arrived or may_be_more) or not all(promoted):
                await asyncio.sleep(began + RETRY_EVERY - loop.time())

    async def _on_message(self, message: Msg) -> None:
        self._arrived.append(message)

    async def _promote(self, message: Msg) -> bool:
        handle, seq = handle_in(message.subject), message.metadata.sequence.stream
        try:
            await self._jobs.copy(self._lane, handle, message.data, self._stream, seq)
        except BrokerError:  # a store that is full of delayed jobs must drain too
            await self._run_here(message)
            return False
        await self._connection.send(message.reply)
        return True

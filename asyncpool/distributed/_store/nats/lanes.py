"""A worker's side of one lane: what to ask the server for and when, its rate, and its delays."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from math import inf
from typing import Final

from nats.aio.msg import Msg

from asyncpool import Rate
from asyncpool.distributed import format
from asyncpool.distributed._store.nats.api import StoreFull
from asyncpool.distributed._store.nats.claims import Claims, NatsClaim
from asyncpool.distributed._store.nats.connection import Connection
from asyncpool.distributed._store.nats.fetching import MAX_BATCH, MakeFetcher, hand_back
from asyncpool.distributed._store.nats.jobs import Jobs, seconds_until_due
from asyncpool.distributed._store.nats.names import Stream, handle_in
from asyncpool.distributed._store.nats.pauses import Holds
from asyncpool.distributed._store.nats.records import Cells
from asyncpool.distributed._store.rates import LOOKAHEAD, RateState
from asyncpool.distributed._store.retries import RETRY_EVERY, LogOnce
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.waiting import wait_at_most

# After an outage, other workers need a moment to renew the leases of the jobs that they hold.
SETTLE_AFTER_RECONNECT: Final = 1.0
POLL_EVERY: Final = 0.25  # nothing announces a retry that has fallen due
# A job's announcement can outrun its storing, so a fetch that follows one lingers a moment.
LINGER: Final = 0.02
KEEP_SPARES_FOR: Final = 1.0

LONG_POLL: Final = 1.0


class NatsLane:
    def __init__(
        self,
        lane: str,
        stream: Stream,
        connection: Connection,
        claims: Claims,
        make_fetcher: MakeFetcher,
        rate: SharedRate | None,
    ) -> None:
        self.is_paused = False
        self.holds = Holds()
        self._lane = lane
        self._stream = stream
        self._connection = connection
        self._claims = claims
        self._rate = rate
        self._warning = LogOnce("cannot keep the rate", lane=lane)
        self._fetcher = make_fetcher(stream, self._on_message)
        self._arrived: deque[NatsClaim] = deque()
        self._on_server = 0  # our guess at what it could deliver now
        self._last_pending = 0
        self._listening = self._announced = False
        self._sign_of_work = asyncio.Event()

    @property
    def backlog(self) -> int:
        if self._is_stopped or self._closed_for() > 0:
            return 0
        return len(self._arrived) + (self._on_server if self._may_fetch() else 0)

    @property
    def _is_stopped(self) -> bool:
        return self.is_paused or bool(self.holds)

    def taken(self) -> list[int]:
        """The numbers in the lane's stream of the jobs that this process has set about."""
        claims = set(self._claims.held.values()).difference(self._arrived)
        return [claim.seq for claim in claims if claim.stream == self._stream]

    async def wait_for_work(self) -> None:
        self._connection.check_open()
        self._sign_of_work.clear()
        if (closed_for := self._closed_for()) > 0:
            await asyncio.sleep(max(min(closed_for, POLL_EVERY), 0.001))
            self._on_server = max(self._on_server, 1)
            return
        if self._is_stopped or self._listening or not self._may_fetch():
            await wait_at_most(self._sign_of_work, POLL_EVERY)
        else:
            # For one message only: a busy lane would send us every job twice.
            self._listening = True
            listener = await self._connection.subscribe(self._stream.subject("*"), self._on_publish)
            await self._connection.unsubscribe(listener, after=1)
        self._on_server = 1

    async def claim(self, count: int) -> list[NatsClaim]:
        if self._rate is None:
            return await self._fetch(count)
        claims: list[NatsClaim] = []
        try:
            if count := await self._rate.allowance(count):
                claims = await self._fetch(count)
            booked = await self._book(self._rate, claims)
            self._warning.reset()
        except BrokerError as error:
            self._connection.check_open()
            self._warning.log(error)
            booked, self._rate.closed_until = [], time.time() + POLL_EVERY
        for claim in set(claims).difference(booked):
            await claim.release()
        return booked

    async def _book(self, rate: SharedRate, claims: list[NatsClaim]) -> list[NatsClaim]:
        """A job whose time is up will not run, and so costs nothing."""
        late, costs = [], {}
        for claim in claims:
            job = format.envelope_of(claim.data)
            if format.gives_up_at(job, has_started=claim.may_have_started) <= time.time():
                late.append(claim)
            else:
                costs[claim] = job.cost
        starts = await rate.book(list(costs.values())) if costs else []
        offset = time.time() - asyncio.get_running_loop().time()
        for claim, start in zip(costs, starts, strict=False):
            claim.starts_at = start - offset
        return late + list(costs)[: len(starts)]

    def _closed_for(self) -> float:
        return 0 if self._rate is None else self._rate.closed_until - time.time()

    async def _fetch(self, count: int) -> list[NatsClaim]:
        if not self._arrived and self._may_fetch():
            wait, self._announced = LINGER if self._announced else 0, False
            may_be_more = await self._fetcher.fetch(count, wait)
            # The server's count leaves out redeliveries, so guess that as many again will follow.
            guess = max(self._last_pending, 2 * len(self._arrived), 1)
            self._on_server = guess if may_be_more else 0
        if self._is_stopped:  # what has just come goes back as spares
            return []
        return [self._arrived.popleft() for _ in range(min(count, len(self._arrived)))]

    async def offer(self, stream: Stream, message: Msg, due: bool) -> None:
        if claim := await self._claims.take(self._lane, stream, message, due):
            self._arrived.append(claim)
            self._sign_of_work.set()

    async def hand_back_spares(self) -> None:
        """Jobs that came after their fetch was given up, and that no worker has been free for."""
        too_old = asyncio.get_running_loop().time() - KEEP_SPARES_FOR
        while self._arrived and self._arrived[0].arrived_at < too_old:
            await self._arrived.popleft().release()

    def _may_fetch(self) -> bool:
        settled_at = self._connection.reconnected_at + SETTLE_AFTER_RECONNECT
        is_settled = asyncio.get_running_loop().time() > settled_at
        return is_settled and self._connection.client.is_connected

    async def _on_message(self, message: Msg) -> None:
        self._last_pending = message.metadata.num_pending
        await self.offer(self._stream, message, due=False)

    async def _on_publish(self, _: Msg) -> None:
        self._listening, self._announced = False, True
        self._sign_of_work.set()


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

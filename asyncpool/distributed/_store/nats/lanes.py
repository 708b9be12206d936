"""One lane as a source of claims: what to ask the server for, and when."""

import asyncio
import time
from collections import deque
from typing import Final

from nats.aio.msg import Msg

from asyncpool.distributed import format
from asyncpool.distributed._store.nats.claims import Claims, NatsClaim
from asyncpool.distributed._store.nats.connection import Connection
from asyncpool.distributed._store.nats.fetching import MakeFetcher
from asyncpool.distributed._store.nats.holds import Holds
from asyncpool.distributed._store.nats.names import Stream
from asyncpool.distributed._store.nats.rates import SharedRate
from asyncpool.distributed._store.retries import LogOnce
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.waiting import wait_at_most

# After an outage, other workers need a moment to renew the leases of the jobs that they hold.
SETTLE_AFTER_RECONNECT: Final = 1.0
POLL_EVERY: Final = 0.25  # nothing announces a retry that has fallen due
# A job's announcement can outrun its storing, so a fetch that follows one lingers a moment.
LINGER: Final = 0.02
KEEP_SPARES_FOR: Final = 1.0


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

"""A worker process's dealings with the database: its lanes, and the chores that they need."""

import asyncio
import uuid
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, Final

from asyncpool._base.log import log
from asyncpool._base.settings import rate_list
from asyncpool.distributed import format
from asyncpool.distributed._store.interface import StoreSettings
from asyncpool.distributed._store.retries import keep_doing
from asyncpool.distributed._store.sql import adding, links, operating
from asyncpool.distributed._store.sql.changes import Departure, let_go
from asyncpool.distributed._store.sql.claiming import LaneRules
from asyncpool.distributed._store.sql.claims import Claims
from asyncpool.distributed._store.sql.database import (
    CALLED_OFF,
    LINKS,
    MISSED,
    WORK,
    Database,
    Transaction,
)
from asyncpool.distributed._store.sql.lanes import SqlLane
from asyncpool.distributed._store.sql.waiters import Waiters
from asyncpool.distributed.errors import BrokerError

LONGEST_RENEWAL: Final = 5.0  # which is also how a cancellation is found if its news is lost
SHORTEST_REST: Final = 0.005
LONGEST_FAREWELL: Final = 1.0

_LAPSED: Final = """
SELECT id, claim FROM asyncpool_jobs
WHERE app = :app AND state = 'running' AND lease_until < :before LIMIT 1000 {skip locked}
"""


class SqlSession:
    def __init__(
        self,
        app: StoreSettings,
        database: Database,
        waiters: Waiters,
        worker: format.Presence,
        lease: float,
    ) -> None:
        self._app = app
        self._database = database
        self._lease = lease
        self._renew_every = min(lease / 3, LONGEST_RENEWAL * database.poll_every)
        self._worker = worker
        self._id = uuid.uuid4().hex
        self._claims = Claims(database, waiters, lease, app.result_ttl)
        self._in_doubt = asyncio.Event()  # whether the jobs that we hold are still wanted
        self._links_stirred = asyncio.Event()
        self._heard_of_a_cancel = False
        self._last_look = 0.0
        self.sources = {
            lane: SqlLane(self._rules(lane), self._claims, worker.workers, self._on_claimed)
            for lane in worker.lanes
        }
        self._signs = {
            WORK + format.token(lane): source.sign_of_work for lane, source in self.sources.items()
        } | {CALLED_OFF: self._in_doubt, LINKS: self._links_stirred}
        database.listen(self._hear)

    @property
    def is_saving(self) -> bool:
        return self._claims.unsaved > 0

    async def open(self) -> None:
        await self._claims.renew()
        await self._show_presence()

    def chores(self) -> list[Coroutine[Any, Any, None]]:
        every = self._database.poll_every
        repeat = partial(keep_doing, rest=SHORTEST_REST, check_open=self._database.check_open)
        return [
            repeat(self._claims.renew, self._renew_every, self._in_doubt),
            repeat(self._show_presence, self._renew_every),
            repeat(self._resolve_links, every, self._links_stirred),
            repeat(self._take_back_lapsed, every),
            repeat(self._delete_old, every),
        ]

    async def close(self) -> None:
        await self._claims.close()
        if held := len(self._claims.held):
            log.warning("the store was not told of some jobs, which will run again", jobs=held)
        with suppress(BrokerError, TimeoutError):  # then its row lapses
            async with asyncio.timeout(LONGEST_FAREWELL):
                await self._database.write(partial(operating.leave, worker_id=self._id), 0.1)

    async def _show_presence(self) -> None:
        lasts = 3 * self._renew_every
        await self._database.write(lambda tx: operating.attend(tx, self._id, self._worker, lasts))

    def _rules(self, name: str) -> LaneRules:
        app, lane = self._app, self._app.lanes[name]
        rates, key_rates = rate_list("rate", lane.rate), rate_list("key_rate", lane.key_rate)
        return LaneRules(
            app.name, name, rates, lane.key_limit, key_rates, self._lease, app.result_ttl
        )

    def _hear(self, news: Sequence[str]) -> None:
        for word in self._signs if MISSED in news else self._signs.keys() & news:
            self._signs[word].set()
            self._heard_of_a_cancel |= word == CALLED_OFF

    def _on_claimed(self) -> None:
        """The news of a cancellation can overtake the answer to the claim of that job."""
        if self._heard_of_a_cancel:
            self._heard_of_a_cancel = False
            self._in_doubt.set()

    async def _resolve_links(self) -> None:
        resolve = partial(links.resolve, app=self._app.name, ttl=self._app.result_ttl)
        while await self._database.read(links.any_stirred, inf):
            if not await self._database.write(resolve, inf):
                await asyncio.sleep(SHORTEST_REST)

    async def _take_back_lapsed(self) -> None:
        """Only leases that had run out at the last look. After an outage, all need that moment."""
        before, ttl = self._last_look, self._app.result_ttl

        async def take_back(tx: Transaction) -> tuple[float, int]:
            if lapsed := await tx.rows(_LAPSED, before=before):
                await let_go(tx, [Departure(job, token, lost=1) for job, token in lapsed], ttl)
            return (await tx.rows("SELECT :now"))[0][0], len(lapsed)

        self._last_look, count = await self._database.write(take_back, inf)
        if count:
            log.warning("took back jobs whose worker was lost", jobs=count)

    async def _delete_old(self) -> None:
        while await self._database.write(partial(adding.delete_old, ttl=self._app.result_ttl), inf):
            await asyncio.sleep(SHORTEST_REST)

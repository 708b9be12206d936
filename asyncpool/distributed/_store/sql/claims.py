"""The jobs that one worker process holds: their leases, and the storing of their outcomes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Final

import msgspec

from asyncpool._base.nobody import nobody
from asyncpool._base.waiting import Signal
from asyncpool.distributed import format
from asyncpool.distributed._store.retries import LogOnce
from asyncpool.distributed._store.sql.batches import Batches
from asyncpool.distributed._store.sql.changes import (
    IS_HELD,
    Departure,
    let_go,
)
from asyncpool.distributed._store.sql.claiming import Taken
from asyncpool.distributed._store.sql.database import Database
from asyncpool.distributed._store.sql.loans import Lender
from asyncpool.distributed._store.sql.waiters import Waiters
from asyncpool.distributed.errors import BrokerError

TRY_AGAIN_AFTER: Final = 1.0

_RENEW: Final = f"""
UPDATE asyncpool_jobs SET lease_until = :now + :lease FROM {{claims: handle text, token bigint}}
WHERE {IS_HELD} RETURNING id, claim, outcome
"""
_NOTE: Final = f"""
UPDATE asyncpool_jobs SET progress = note FROM {{notes: handle text, token bigint, note bytea}}
WHERE {IS_HELD}
"""


class Claims:
    def __init__(
        self, database: Database, waiters: Waiters, lease: float, result_ttl: float
    ) -> None:
        self.database = database
        self.waiters = waiters
        self.held: dict[tuple[str, int], SqlClaim] = {}  # these are renewed
        self.notes: Batches[tuple[str, int, bytes], None] = Batches(self._write_notes)
        self.unsaved = 0
        self.saved = Signal()
        self._departures: Batches[Departure, None] = Batches(self._save)
        self._has_renewed = False
        self._lease = lease
        self._result_ttl = result_ttl
        self._warning = LogOnce("holding results until the store takes them")

    def depart(self, departure: Departure) -> None:
        self.unsaved += 1
        saved = self._departures.add(departure, len(departure.result or b""))
        saved.add_done_callback(asyncio.Future.exception)  # only closing can fail it

    async def renew(self) -> None:
        """Also finds the jobs that were cancelled, or have gone to another worker."""
        if not (claims := sorted(self.held)) and self._has_renewed:
            return
        self._has_renewed = True  # the first time sets up what later ones need
        rows = await self.database.write_urgently(_RENEW, claims=claims, lease=self._lease)
        ours = {(handle, token) for handle, token, outcome in rows if outcome is None}
        for each in claims:
            if each not in ours and each in self.held:
                self.held[each].on_called_off()

    async def close(self) -> None:
        for batches in self._departures, self.notes:
            await batches.close()

    async def _save(self, departures: list[Departure]) -> None:
        work = partial(let_go, departures=departures, ttl=self._result_ttl)
        while True:
            try:
                await self.database.write(work, inf)
                break
            except BrokerError as error:
                self.database.check_open()
                self._warning.log(error)
                await asyncio.sleep(TRY_AGAIN_AFTER)
        self._warning.reset()
        for departure in departures:
            del self.held[departure[:2]]
        self.unsaved -= len(departures)
        self.saved.notify()

    async def _write_notes(self, notes: list[tuple[str, int, bytes]]) -> None:
        latest = sorted({note[:2]: note for note in notes}.values())
        await self.database.write(lambda tx: tx.rows(_NOTE, notes=latest))


class SqlClaim:
    unexplained = False  # the store counts each lease that runs out

    def __init__(
        self, claims: Claims, lane: str, job: Taken, token: int, starts_at: float, is_limited: bool
    ) -> None:
        self.handle = job.handle
        self.lane = lane
        self.data = job.message
        self.progress = job.progress
        self.priority = job.priority
        self.ready_at = job.ready_at
        self.starts_at = starts_at
        self.holds_a_key = is_limited and bool(job.key)
        self.is_running = False
        self.on_called_off: Callable[[], None] = nobody
        self._claims = claims
        self._key = job.key
        self._token = token
        self._lender: Lender | None = None
        self._has_departed = False
        claims.held[self.handle, token] = self

    async def open(self) -> bool:
        return True

    async def note(self, progress: format.Progress) -> None:
        await self._claims.notes.add((self.handle, self._token, msgspec.json.encode(progress)))

    async def lend_key(self, handle: str) -> None:
        database, waiters = self._claims.database, self._claims.waiters
        self._lender = self._lender or Lender(database, waiters, self.lane, self._key)
        await self._lender.lend_for(handle)

    async def finish(self, result: bytes, outcome: format.Outcome) -> None:
        self._depart(Departure(self.handle, self._token, outcome, result))

    async def retry(self, progress: format.Progress, wait: float) -> None:
        note = msgspec.json.encode(progress)
        # Even with no backoff, it goes behind the jobs that are ready now.
        self._depart(Departure(self.handle, self._token, progress=note, wait=max(wait, 1e-6)))

    async def release(self, wait: float = 0) -> None:
        if not self._has_departed:
            self._depart(Departure(self.handle, self._token, wait=wait))

    def _depart(self, departure: Departure) -> None:
        self._has_departed = True
        self._claims.depart(departure)

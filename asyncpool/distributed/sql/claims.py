"""The jobs that one worker process holds: their leases, and the storing of their outcomes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import Final

import msgspec

from asyncpool._base.nobody import nobody
from asyncpool._base.waiting import Signal
from asyncpool.distributed import wire
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.outages import Complaint
from asyncpool.distributed.sql.batches import Batches
from asyncpool.distributed.sql.changes import (
    CHANGED,
    IN_APP,
    IS_HELD,
    Departure,
    follow_up,
    let_go,
)
from asyncpool.distributed.sql.claiming import Taken
from asyncpool.distributed.sql.database import Database, Transaction
from asyncpool.distributed.sql.turns import ON_LOAN

TRY_AGAIN_AFTER: Final = 1.0

_RENEW: Final = f"""
UPDATE asyncpool_jobs SET lease_until = :now + :lease FROM {{claims: handle text, token bigint}}
WHERE {IS_HELD} RETURNING id, claim, outcome
"""
_NOTE: Final = f"""
UPDATE asyncpool_jobs SET progress = note FROM {{notes: handle text, token bigint, note bytea}}
WHERE {IS_HELD}
"""
_LINES: Final = f"SELECT id, lane, key FROM asyncpool_jobs WHERE id IN {{handles}} AND {IN_APP}"
_LEND: Final = f"""
UPDATE asyncpool_jobs SET priority = {ON_LOAN} WHERE id = :handle AND {IN_APP} AND outcome IS NULL
{CHANGED}
"""


class Claims:
    def __init__(self, database: Database, lease: float, result_ttl: float) -> None:
        self.database = database
        self.held: dict[tuple[str, int], SqlClaim] = {}  # these are renewed
        self.notes: Batches[tuple[str, int, bytes], None] = Batches(self._write_notes)
        self.lines: Batches[str, tuple[str, str] | None] = Batches(self._read_lines)
        self.unsaved = 0
        self.saved = Signal()
        self._departures: Batches[Departure, None] = Batches(self._save)
        self._lease = lease
        self._result_ttl = result_ttl
        self._complaint = Complaint("holding results until the store takes them")

    def depart(self, departure: Departure) -> None:
        self.unsaved += 1
        saved = self._departures.add(departure, len(departure.result or b""))
        saved.add_done_callback(asyncio.Future.exception)  # only closing can fail it

    async def renew(self) -> None:
        """Also finds the jobs that were cancelled, or have gone to another worker."""
        if not (claims := list(self.held)):
            return
        rows = await self.database.write(
            lambda tx: tx.rows(_RENEW, claims=claims, lease=self._lease), inf
        )
        ours = {(handle, token) for handle, token, outcome in rows if outcome is None}
        for each in claims:
            if each not in ours and each in self.held:
                self.held[each].on_called_off()

    async def close(self) -> None:
        for batches in self._departures, self.notes, self.lines:
            await batches.close()

    async def _save(self, departures: list[Departure]) -> None:
        work = partial(let_go, departures=departures, ttl=self._result_ttl)
        while True:
            try:
                await self.database.write(work, inf)
                break
            except BrokerError as error:
                self.database.check_open()
                self._complaint.make(error)
                await asyncio.sleep(TRY_AGAIN_AFTER)
        self._complaint.drop()
        for departure in departures:
            del self.held[departure[:2]]
        self.unsaved -= len(departures)
        self.saved.notify()

    async def _write_notes(self, notes: list[tuple[str, int, bytes]]) -> None:
        latest = list({note[:2]: note for note in notes}.values())
        await self.database.write(lambda tx: tx.rows(_NOTE, notes=latest))

    async def _read_lines(self, handles: list[str]) -> Sequence[tuple[str, str] | None]:
        rows = await self.database.read(lambda tx: tx.rows(_LINES, handles=handles), inf)
        lines = {handle: (lane, key) for handle, lane, key in rows}
        return [lines.get(handle) for handle in handles]


class SqlClaim:
    unexplained = False  # the store counts each lease that runs out

    def __init__(
        self, claims: Claims, lane: str, job: Taken, token: int, starts_at: float, is_limited: bool
    ) -> None:
        self.handle = job.handle
        self.lane = lane
        self.data = job.message
        self.progress = job.progress
        self.starts_at = starts_at
        self.holds_a_key = is_limited and bool(job.key)
        self.is_running = False
        self.on_called_off: Callable[[], None] = nobody
        self._claims = claims
        self._key = job.key
        self._token = token
        self._loan: asyncio.Lock | None = None
        self._has_departed = False
        claims.held[self.handle, token] = self

    async def open(self) -> bool:
        return True

    async def note(self, progress: wire.Progress) -> None:
        await self._claims.notes.add((self.handle, self._token, msgspec.json.encode(progress)))

    async def lend_key(self, handle: str) -> None:
        """To one job at a time, so that no more of the key's jobs are at work than before."""

        async def lend(tx: Transaction) -> None:
            await follow_up(tx, await tx.rows(_LEND, handle=handle))

        self._loan = self._loan or asyncio.Lock()
        with suppress(BrokerError):
            if await self._claims.lines.add(handle) == (self.lane, self._key):
                async with self._loan:
                    await self._claims.database.write(lend, inf)
                    await asyncio.Future()

    async def finish(self, result: bytes, outcome: wire.Outcome) -> None:
        self._depart(Departure(self.handle, self._token, outcome, result))

    async def retry(self, progress: wire.Progress, wait: float) -> None:
        note = msgspec.json.encode(progress)
        # Even with no backoff, it goes behind the jobs that are ready now.
        self._depart(Departure(self.handle, self._token, progress=note, wait=max(wait, 1e-6)))

    async def release(self, wait: float = 0) -> None:
        if not self._has_departed:
            self._depart(Departure(self.handle, self._token, wait=wait))

    def _depart(self, departure: Departure) -> None:
        self._has_departed = True
        self._claims.depart(departure)

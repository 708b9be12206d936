"""A task that awaits a job lends its key's place, if that job cannot end without one.

The borrower is the awaited job, or one that this needs or has submitted, at any remove. It goes
first in its lane, and does not count against `key_limit`. The loan is written on the lender's
slot, and so ends with that slot at the latest.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Final

from asyncpool.distributed._store.sql.database import Database, Request, step
from asyncpool.distributed._store.sql.jobs import work_in
from asyncpool.distributed._store.sql.waiters import Waiters
from asyncpool.distributed.errors import BrokerError, JobNotFound

AT_ONCE: Final = 500
SHORTEST_LOOK: Final = 0.02
LONGEST_LOOK: Final = 1.0
WRITE_AGAIN_AFTER: Final = 10.0

_BORROWER: Final = """
SELECT id FROM asyncpool_jobs
WHERE id IN (:handles) AND app = :app AND lane = :lane AND key = :key
    AND state || '' IN ('ready', 'running')
LIMIT 1
"""
_NEEDED: Final = f"""
SELECT job, needs FROM asyncpool_dependencies
WHERE job IN (:handles) AND state < 'met' AND app = :app LIMIT {AT_ONCE};

SELECT parent, id FROM asyncpool_jobs
WHERE parent IN (:handles) AND parent IS NOT NULL AND app || '' = :app LIMIT {AT_ONCE}
"""
_LEND: Final = """
INSERT INTO asyncpool_dirty_keys (app, lane, key)
SELECT app, lane, key FROM asyncpool_key_slots
WHERE id = :slot AND coalesce(lent_to, '') <> :borrower;

UPDATE asyncpool_key_slots SET lent_to = nullif(:borrower, '')
WHERE id = :slot AND coalesce(lent_to, '') <> :borrower
"""


class Lender:
    """One running job's place, which it lends to one job at a time."""

    def __init__(self, database: Database, waiters: Waiters, **slot: str) -> None:
        self._database = database
        self._waiters = waiters
        self._slot = slot  # its id as `slot`, its lane and its key
        self._awaited: Counter[str] = Counter()
        self._last_write: asyncio.Task[None] | None = None
        self._lending: asyncio.Task[None] | None = None
        self._on_behalf_of: str | None = None

    async def lend_for(self, awaited: str) -> None:
        """Until cancelled."""
        self._awaited[awaited] += 1
        self._lending = self._lending or asyncio.create_task(self._lend())
        try:
            await asyncio.Future()
        finally:
            self._awaited[awaited] -= 1
            if not self._awaited[awaited]:
                del self._awaited[awaited]
                if self._lending and (awaited == self._on_behalf_of or not self._awaited):
                    self._lending.cancel()
                    self._on_behalf_of = None
                    self._lending = asyncio.create_task(self._lend()) if self._awaited else None

    async def _lend(self) -> None:
        pause = SHORTEST_LOOK
        while True:
            with suppress(BrokerError):
                found = await self._find(list(islice(self._awaited, AT_ONCE)))
                if found is not None and found[0] in self._awaited:
                    pause, self._on_behalf_of = SHORTEST_LOOK, found[0]
                    await self._lend_to(found[1])
                    continue
            await asyncio.sleep(pause := min(2 * pause, LONGEST_LOOK))

    async def _find(self, awaited: list[str]) -> tuple[str, str] | None:
        """An awaited job, and the nearest borrower on its behalf."""
        roots, level = {handle: handle for handle in awaited}, awaited
        while level:
            reads = [step(_BORROWER, handles=level, **self._slot), step(_NEEDED, handles=level)]
            found, needed = await self._database.run(Request(reads=reads))
            if found:
                return roots[found[0][0]], found[0][0]
            further = {job: roots[above] for above, job in needed if job not in roots}
            roots, level = roots | further, list(further)
        return None

    async def _lend_to(self, borrower: str) -> None:
        try:
            while True:  # again, in case a write that we gave up on has arrived since
                await asyncio.shield(self._write(borrower))
                with suppress(TimeoutError):
                    async with asyncio.timeout(WRITE_AGAIN_AFTER):
                        with suppress(JobNotFound):
                            await self._waiters.result(borrower)
                        return
        finally:
            self._write("")

    def _write(self, borrower: str) -> asyncio.Task[None]:
        """Writes go in order, and none is cancelled, or the end of one loan could undo the next."""

        async def write(earlier: asyncio.Task[None] | None) -> None:
            if earlier is not None:
                await asyncio.wait([earlier])
            lending = step(_LEND, borrower=borrower, **self._slot)
            with suppress(BrokerError):
                await self._database.run(Request([lending], notify=work_in([self._slot["lane"]])))

        self._last_write = asyncio.create_task(write(self._last_write))
        return self._last_write

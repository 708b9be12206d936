"""A task that awaits a job lends its key's place, if that job cannot end without one.

The borrower is the awaited job, or one that this needs or has submitted, at any remove. It goes
first in its lane, and does not count against `key_limit`. Once the loan is taken back it counts
again, and no further job of that key starts while they are too many.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import islice
from math import inf
from typing import Final

from asyncpool.distributed._store.sql.changes import CHANGED, IN_APP, follow_up
from asyncpool.distributed._store.sql.database import Database, Transaction
from asyncpool.distributed._store.sql.turns import ON_LOAN
from asyncpool.distributed._store.sql.waiters import Waiters
from asyncpool.distributed.errors import BrokerError, JobNotFound

AT_ONCE: Final = 500
SHORTEST_LOOK: Final = 0.02
LONGEST_LOOK: Final = 1.0

_BORROWER: Final = f"""
SELECT id FROM asyncpool_jobs
WHERE id IN {{handles}} AND {IN_APP} AND lane = :lane AND key = :key AND outcome IS NULL
    AND state || '' IN ('ready', 'running')
LIMIT 1
"""
_NEEDED: Final = f"""
SELECT job, needs FROM asyncpool_links WHERE job IN {{handles}} AND is_met = false AND {IN_APP}
UNION ALL SELECT parent, id FROM asyncpool_jobs
WHERE parent IN {{handles}} AND parent IS NOT NULL AND outcome IS NULL AND {IN_APP}
LIMIT {AT_ONCE}
"""
_SET: Final = f"""
UPDATE asyncpool_jobs SET priority = CASE WHEN :is_lent THEN {ON_LOAN} ELSE own_priority END
WHERE id = :handle AND {IN_APP} AND (priority = {ON_LOAN}) <> :is_lent {CHANGED}
"""


class Lender:
    """One running job's place, which it lends to one job at a time."""

    def __init__(self, database: Database, waiters: Waiters, lane: str, key: str) -> None:
        self._database = database
        self._waiters = waiters
        self._lane = lane
        self._key = key
        self._awaited: Counter[str] = Counter()
        self._place = asyncio.Lock()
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
        async with self._place:  # the last loan may still be on its way back
            with suppress(BrokerError):
                while True:
                    find = partial(self._find, awaited=list(islice(self._awaited, AT_ONCE)))
                    if (found := await self._database.read(find, inf)) is None:
                        await asyncio.sleep(pause := min(2 * pause, LONGEST_LOOK))
                    elif found[0] in self._awaited:
                        pause, self._on_behalf_of = SHORTEST_LOOK, found[0]
                        await self._lend_to(found[1])

    async def _find(self, tx: Transaction, awaited: list[str]) -> tuple[str, str] | None:
        """An awaited job, and the nearest borrower on its behalf."""
        roots, level = {handle: handle for handle in awaited}, awaited
        while level:
            if found := await tx.rows(_BORROWER, handles=level, lane=self._lane, key=self._key):
                return roots[found[0][0]], found[0][0]
            needed = await tx.rows(_NEEDED, handles=level)
            further = {job: roots[above] for above, job in needed if job not in roots}
            roots, level = roots | further, list(further)
        return None

    async def _lend_to(self, borrower: str) -> None:
        try:
            while True:
                await self._set(borrower, is_lent=True)  # again, as another lender may take it back
                with suppress(TimeoutError):
                    async with asyncio.timeout(LONGEST_LOOK):
                        with suppress(JobNotFound):
                            await self._waiters.result(borrower)
                        return
        finally:
            taking_back = asyncio.ensure_future(self._set(borrower, is_lent=False))
            taking_back.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.shield(taking_back)  # the wait may end just as the borrower has

    async def _set(self, handle: str, is_lent: bool) -> None:
        async def work(tx: Transaction) -> None:
            await follow_up(tx, await tx.rows(_SET, handle=handle, is_lent=is_lent))

        await self._database.write(work, inf)

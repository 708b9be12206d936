"""A task that awaits a job with its own key lends it its place, or neither would ever go on.

A job on loan goes first in its lane, and does not count against `key_limit`. Once the loan is
taken back it counts again, and no further job of that key starts while they are too many.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from typing import Final

from asyncpool.distributed.errors import BrokerError, JobNotFound
from asyncpool.distributed.sql.batches import Batches
from asyncpool.distributed.sql.changes import CHANGED, IN_APP, follow_up
from asyncpool.distributed.sql.database import Database, Transaction
from asyncpool.distributed.sql.turns import ON_LOAN
from asyncpool.distributed.sql.waiters import Waiters

LOOK_EVERY: Final = 1.0

_LINES: Final = f"""
SELECT id, lane, key, state FROM asyncpool_jobs WHERE id IN {{handles}} AND {IN_APP}
"""
# The awaited job, or one that it needs.
_BORROWER: Final = f"""
WITH RECURSIVE needed(handle) AS (
    SELECT CAST(:handle AS text)
    UNION SELECT needs FROM needed CROSS JOIN asyncpool_links WHERE job = handle AND {IN_APP}
)
SELECT id FROM needed CROSS JOIN asyncpool_jobs
WHERE id = handle AND {IN_APP} AND lane = :lane AND key = :key AND outcome IS NULL
    AND state || '' IN ('ready', 'running')
LIMIT 1
"""
_SET: Final = f"""
UPDATE asyncpool_jobs SET priority = CASE WHEN :is_lent THEN {ON_LOAN} ELSE own_priority END
WHERE id = :handle AND {IN_APP} AND (priority = {ON_LOAN}) <> :is_lent {CHANGED}
"""


class Loans:
    def __init__(self, database: Database, waiters: Waiters) -> None:
        self._database = database
        self._waiters = waiters
        self._lines: Batches[str, tuple[str, str, str] | None] = Batches(self._read_lines)

    async def lend(self, lane: str, key: str, place: asyncio.Lock, awaited: str) -> None:
        """Until cancelled. Holding `place` keeps a task's loans to one at a time."""
        with suppress(BrokerError, JobNotFound):
            line = await self._lines.add(awaited)
            if line is None or not (line[:2] == (lane, key) or line[2] == "blocked"):
                return
            while True:
                async with place:
                    found = await self._database.read(
                        lambda tx: tx.rows(_BORROWER, handle=awaited, lane=lane, key=key), inf
                    )
                    if found:
                        await self._lend_to(found[0][0])
                if not found:
                    await asyncio.sleep(LOOK_EVERY)

    async def close(self) -> None:
        await self._lines.close()

    async def _lend_to(self, borrower: str) -> None:
        try:
            while True:
                await self._set(borrower, is_lent=True)  # again, as another lender may take it back
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_EVERY):
                        await self._waiters.result(borrower)
                        return
        finally:
            await self._set(borrower, is_lent=False)

    async def _set(self, handle: str, is_lent: bool) -> None:
        async def work(tx: Transaction) -> None:
            await follow_up(tx, await tx.rows(_SET, handle=handle, is_lent=is_lent))

        await self._database.write(work, inf)

    async def _read_lines(self, handles: list[str]) -> Sequence[tuple[str, str, str] | None]:
        rows = await self._database.read(lambda tx: tx.rows(_LINES, handles=handles), inf)
        lines = {handle: (lane, key, state) for handle, lane, key, state in rows}
        return [lines.get(handle) for handle in handles]

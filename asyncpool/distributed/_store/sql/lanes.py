"""One lane as a source of claims: when to look, and for how many jobs."""

import asyncio
import secrets
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Final

from asyncpool._base.log import log
from asyncpool.distributed._store.retries import LogOnce, NoAnswer
from asyncpool.distributed._store.sql.claiming import LaneRules, claim
from asyncpool.distributed._store.sql.claims import Claims, SqlClaim
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.waiting import wait_at_most

FIRST_GUESS: Final = 4
MOST_AT_ONCE: Final = 500
MOST_BYTES: Final = 32 * 1024 * 1024  # in one claim, going by the size of the last one's jobs
SHORTEST_PAUSE: Final = 0.001
LONGEST_CLOSURE: Final = 1.0  # the job that the rate is closed to may be cancelled or overtaken
AFTER_A_REFUSAL: Final = 0.25


class SqlLane:
    def __init__(
        self, rules: LaneRules, claims: Claims, workers: int, on_claimed: Callable[[], None]
    ) -> None:
        self.backlog = FIRST_GUESS
        self.sign_of_work = asyncio.Event()
        self._rules = rules
        self._claims = claims
        self._workers = workers
        self._on_claimed = on_claimed
        self._most = MOST_AT_ONCE
        self._look_again_at = self._closed_until = -inf  # on the loop's clock
        self._warning = LogOnce("cannot claim jobs", lane=rules.lane)

    async def wait_for_work(self) -> None:
        loop, longest = asyncio.get_running_loop(), self._claims.database.poll_every
        if (closed_for := self._closed_until - loop.time()) > 0:
            await asyncio.sleep(max(min(closed_for, LONGEST_CLOSURE), SHORTEST_PAUSE))
        else:
            wait = max(self._look_again_at - loop.time(), SHORTEST_PAUSE)
            await wait_at_most(self.sign_of_work, min(wait, longest))
        self.backlog = FIRST_GUESS

    async def claim(self, count: int) -> list[SqlClaim]:
        claims, rules, loop = self._claims, self._rules, asyncio.get_running_loop()
        while claims.unsaved > self._workers:  # all of them would run again after a crash
            await claims.saved.wait()
        self.sign_of_work.clear()
        count, token = min(count, self._most), secrets.randbits(52)
        try:
            offset = await claims.database.now() - loop.time()
            haul = await claims.database.write(
                partial(claim, rules=rules, count=count, token=token), AFTER_A_REFUSAL
            )
        except BrokerError as error:
            claims.database.check_open()
            self._complain(error)
            self.backlog, self._closed_until = 0, loop.time() + AFTER_A_REFUSAL
            self._look_again_at = -inf
            return []
        self._warning.reset()
        self._on_claimed()
        if haul.expired:
            log.warning("jobs waited for too long", lane=rules.lane, jobs=haul.expired)
        if haul.jobs:
            size = sum(len(job.message) for job in haul.jobs) // len(haul.jobs)
            self._most = max(1, min(MOST_BYTES // (size + 1), MOST_AT_ONCE))
        is_full = len(haul.jobs) == count
        self.backlog = min(4 * max(self.backlog, count), self._workers) if is_full else 0
        self._look_again_at = haul.look_again_at - offset
        self._closed_until = haul.closed_until - offset
        is_paced, is_limited = rules.rates or rules.key_rates, rules.key_limit is not None
        return [
            SqlClaim(
                claims,
                rules.lane,
                job,
                token,
                job.starts_at - offset if is_paced else 0,
                is_limited,
            )
            for job in haul.jobs
        ]

    def _complain(self, error: BrokerError) -> None:
        if not isinstance(error, NoAnswer):  # the upkeep tells of an outage
            self._warning.log(error)

"""Keeps some storage from new jobs, so that results have room and a full store can drain.

Jobs leave the last tenth of an account's limit alone. A server's own limit cannot be seen, and
other data can fill either. So whoever submits also keeps a *reserve*: filler in the results bucket,
which a worker deletes when a result does not fit.
"""

import asyncio
from collections import deque
from contextlib import suppress
from math import inf
from typing import Final

import msgspec

from asyncpool.distributed._store.interface import StoreSettings
from asyncpool.distributed._store.nats.api import ACCOUNT_FULL, JetStream, Refused, StoreFull
from asyncpool.distributed._store.nats.names import Names
from asyncpool.distributed._store.retries import RETRY_EVERY, TransientError
from asyncpool.distributed.errors import BrokerError

SHARE_FOR_RESULTS: Final = 0.1
MOST_FOR_RESULTS: Final = 64 * 1024 * 1024
SMALLEST_RESERVE: Final = 64 * 1024
RENEW_RESERVE_EVERY: Final = 60.0  # it may have been spent, and it expires as a result does
RECORD_OVERHEAD: Final = 200  # bytes of subject, headers and index
CLUSTER_LAG: Final = 3.0  # nodes tell each other what they use every 1.5 s
FRESH_FOR: Final = 1.0
FRESH_WITHOUT_LIMIT_FOR: Final = 30.0


class _Limits(msgspec.Struct):
    max_storage: int = -1


class _Usage(msgspec.Struct):
    storage: int
    limits: _Limits
    tiers: dict[str, "_Usage"] = {}


class Space:
    """Sizes here are of one copy, while an account is charged for every replica."""

    def __init__(self, app: StoreSettings, js: JetStream, names: Names, max_payload: int) -> None:
        self._js = js
        self._names = names
        self._replicas = app.replicas
        self._max_payload = max_payload
        self._renew_every = min(RENEW_RESERVE_EVERY, app.result_ttl / 2)
        self._lag = CLUSTER_LAG if app.replicas > 1 else 0
        self._sent = 0
        self._may_send = inf  # what `_sent` may grow to
        self._sent_by: deque[tuple[float, int]] = deque([(-inf, 0)])  # at each measurement
        self._refusal: StoreFull | None = None
        self._fresh_until = -inf
        self._reserve_wanted = SMALLEST_RESERVE
        self._reserved, self._reserved_until = 0, -inf
        self._measuring: asyncio.Task[None] | None = None

    async def take(self, size: int) -> None:
        """Make sure that a new job leaves room for results, or raise `StoreFull`.

        It waits while it is unclear whether what we have just sent has filled the account.
        """
        loop, size = asyncio.get_running_loop(), size + RECORD_OVERHEAD
        while self._reserve_wanted < 2 * size:  # one job can take a server past its limit
            self._reserve_wanted *= 2
        while (
            loop.time() >= self._fresh_until
            or self._sent >= self._may_send
            or self._reserved < self._reserve_wanted
        ):
            if self._measuring is None or self._measuring.done():
                self._measuring = loop.create_task(self._measure())
            await asyncio.shield(self._measuring)
            if self._refusal is not None:
                raise StoreFull(self._refusal.args[0], self._refusal.code)
            if self._sent >= self._may_send:
                await asyncio.sleep(RETRY_EVERY)
        self._sent += size

    def note_full(self) -> None:
        """A worker is about to spend the reserve, so it must be back before the next job."""
        self._reserved = 0

    async def spend_reserve(self) -> bool:
        """False if there was none."""
        reserve, was_there = self._names.reserve, False
        with suppress(BrokerError):
            while filler := await self._js.last(reserve, "*", patience=0):
                try:
                    await self._js.delete(reserve, filler.seq)
                except Refused:  # by a bucket of format 1. On 2.9, purged bytes still count.
                    await self._js.call(f"STREAM.PURGE.{reserve.name}", {"filter": filler.subject})
                was_there = True
        return was_there

    async def _measure(self) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        self._sent_by.append((now, self._sent))
        while len(self._sent_by) > 1 and self._sent_by[1][0] <= now - self._lag:
            self._sent_by.popleft()
        used, limit, fresh_for = 0.0, inf, FRESH_FOR
        with suppress(BrokerError):  # then the server is the judge
            used, limit = await self._usage()
            fresh_for = FRESH_WITHOUT_LIMIT_FOR if limit == inf else FRESH_FOR
        for_results = min(limit * SHARE_FOR_RESULTS, MOST_FOR_RESULTS)
        free, self._refusal = limit - for_results - used, None
        if free <= 0:
            self._refusal = StoreFull("the account has space left only for results", ACCOUNT_FULL)
        elif self._reserved < self._reserve_wanted or now > self._reserved_until:
            await self._renew_reserve(min(for_results / 2, self._max_payload))
        self._may_send = self._sent_by[0][1] + free
        self._fresh_until = loop.time() + min(fresh_for, max(self._renew_every / 2, FRESH_FOR))

    async def _renew_reserve(self, most: float) -> None:
        """Each size has its own key, so that small jobs do not shrink the reserve of large ones."""
        wanted = self._reserve_wanted
        size = int(min(wanted, most))
        try:
            await self._js.publish_once(self._names.reserve.subject(str(size)), bytes(size))
        except StoreFull as refusal:
            self._refusal, self._reserved = refusal, 0
            return
        except (TransientError, BrokerError):
            pass  # the job's own publish finds out what is wrong
        self._sent += size
        self._reserved = wanted
        self._reserved_until = asyncio.get_running_loop().time() + self._renew_every

    async def _usage(self) -> tuple[float, float]:
        account = msgspec.json.decode(await self._js.call("INFO", patience=0), type=_Usage)
        usage = account.tiers.get(f"R{self._replicas}", account)
        limit = usage.limits.max_storage if usage.limits.max_storage > 0 else inf
        if usage is account:
            limit /= self._replicas  # a tier's limit is for one copy already
        return usage.storage / self._replicas, limit

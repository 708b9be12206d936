"""Keeps the last of an account's storage from new jobs, so that results have room."""

import asyncio
from collections import deque
from contextlib import suppress
from math import inf
from typing import Final

import msgspec

from asyncpool.distributed._store.nats.api import ACCOUNT_FULL, JetStream, StoreFull
from asyncpool.distributed._store.retries import RETRY_EVERY
from asyncpool.distributed.errors import BrokerError

RESERVED_SHARE: Final = 0.1
MOST_RESERVED: Final = 64 * 1024 * 1024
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

    def __init__(self, js: JetStream, replicas: int) -> None:
        self.lag = CLUSTER_LAG if replicas > 1 else 0
        self._js = js
        self._replicas = replicas
        self._sent = 0
        self._may_send = inf  # what `_sent` may grow to
        self._sent_by: deque[tuple[float, int]] = deque([(-inf, 0)])  # at each measurement
        self._is_full = False
        self._fresh_until = -inf
        self._measuring: asyncio.Task[None] | None = None

    async def take(self, size: int) -> None:
        """Waits while it is unclear whether what we have just sent has filled the account."""
        loop = asyncio.get_running_loop()
        while loop.time() >= self._fresh_until or self._sent >= self._may_send:
            if self._measuring is None or self._measuring.done():
                self._measuring = loop.create_task(self._measure())
            await asyncio.shield(self._measuring)
            if self._is_full:
                raise StoreFull("the account has space left only for results", ACCOUNT_FULL)
            if self._sent >= self._may_send:
                await asyncio.sleep(RETRY_EVERY)
        self._sent += size + RECORD_OVERHEAD

    async def excess(self) -> float:
        """How far the account is over its limit. Negative if it is under."""
        used, limit = await self._usage()
        return used - limit

    async def _measure(self) -> None:
        now = asyncio.get_running_loop().time()
        self._sent_by.append((now, self._sent))
        while len(self._sent_by) > 1 and self._sent_by[1][0] <= now - self.lag:
            self._sent_by.popleft()
        free, fresh_for = inf, FRESH_FOR
        with suppress(BrokerError):  # then the server is the judge
            used, limit = await self._usage()
            free = limit - min(limit * RESERVED_SHARE, MOST_RESERVED) - used
            fresh_for = FRESH_WITHOUT_LIMIT_FOR if limit == inf else FRESH_FOR
        self._is_full, self._may_send = free <= 0, self._sent_by[0][1] + free
        self._fresh_until = asyncio.get_running_loop().time() + fresh_for

    async def _usage(self) -> tuple[float, float]:
        account = msgspec.json.decode(await self._js.call("INFO", patience=0), type=_Usage)
        usage = account.tiers.get(f"R{self._replicas}", account)
        limit = usage.limits.max_storage if usage.limits.max_storage > 0 else inf
        if usage is account:
            limit /= self._replicas  # a tier's limit is for one copy already
        return usage.storage / self._replicas, limit

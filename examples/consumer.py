"""Applies a stream of events, many accounts at once, each account's in order through retries."""

import argparse
import asyncio
import random
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import NamedTuple

import asyncpool
from asyncpool import Pool, Retry, Snooze


class Event(NamedTuple):
    account: int
    version: int


async def stream(events: int, accounts: int) -> AsyncIterator[Event]:
    """Stands in for a partition of a broker."""
    for number in range(events):
        yield Event(account=number % accounts, version=number // accounts + 1)


versions = defaultdict[int, int](int)


async def apply(event: Event) -> None:
    """Stands in for a database that is sometimes busy, and refuses an event out of turn."""
    await asyncio.sleep(random.uniform(0, 0.01))
    if random.random() < 0.1:
        raise ConnectionError("the connection dropped")
    if random.random() < 0.05:
        raise Snooze(0.05)  # the account is locked, which is no failure
    if event.version != versions[event.account] + 1:
        raise ValueError(f"{event} is out of order")
    versions[event.account] = event.version


async def main(events: int, accounts: int) -> None:
    retry = Retry(attempts=10, on=ConnectionError, backoff=0.01)
    async with Pool(workers=20, key_order=True, retry=retry) as pool:
        await pool.for_each(apply, stream(events, accounts), key=lambda event: event.account)
    stats = pool.stats()
    print(f"{sum(versions.values())} events in order, ", end="")
    print(f"through {stats.retried} retries and {stats.snoozed} snoozes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=2_000)
    parser.add_argument("--accounts", type=int, default=50)
    asyncpool.run(main(**vars(parser.parse_args())))

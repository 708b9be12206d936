"""Pick the first of three mirrors to answer, then scrape it through four logged-in sessions.

A session is slow to open and expires without warning, so one that fails is replaced.
"""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import httpx
from fakes import mirrors

import asyncpool
from asyncpool import Pool, ResourcePool, Retry


async def probe(mirror: str) -> str:
    async with httpx.AsyncClient(trust_env=False) as client:
        (await client.get(mirror)).raise_for_status()
    return mirror


@asynccontextmanager
async def log_in(mirror: str) -> AsyncIterator[httpx.AsyncClient]:
    async with httpx.AsyncClient(base_url=mirror, trust_env=False) as client:
        client.params = {"session": (await client.post("/login")).raise_for_status().text}
        print("logged in")
        yield client
        print("logged out")


async def main(pages: int) -> None:
    async def scrape(number: int) -> None:
        async with sessions.acquire() as client:  # the wait for one is not part of the timeout
            print((await client.get(f"/{number}")).raise_for_status().text)

    async with mirrors() as urls, Pool(20, timeout=5) as pool:
        mirror = await pool.first(probe, urls, stagger=0.2)
        async with ResourcePool(
            partial(log_in, mirror), size=4, discard_on=httpx.HTTPError
        ) as sessions:
            await pool.for_each(scrape, range(pages), retry=Retry(attempts=10, on=httpx.HTTPError))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=200)
    asyncpool.run(main(**vars(parser.parse_args())))

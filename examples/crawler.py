"""A crawl that keeps to each host's own delay, and outlasts an outage. Ctrl-C stops it cleanly."""

import argparse
import re
import time

import httpx
from fakes import linked_site

import asyncpool
from asyncpool import Breaker, JobTimeout, Pool, Rate, Retry, Snooze


def is_outage(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error
    return isinstance(error, httpx.TransportError | JobTimeout)


async def crawl(start: str) -> None:
    seen: set[httpx.URL] = set()
    pool = Pool(
        workers=20,
        key_limit=1,  # for each host, until its robots.txt has been read
        key_rate=Rate(1, per=1),
        timeout=1,
        retry=Retry(attempts=6, on=is_outage),
        breaker=Breaker(failures=2, cooldown=1, give_up=60, on=is_outage),
    )

    async def get(url: httpx.URL) -> str:
        response = await client.get(url)
        if response.status_code == 429:
            raise Snooze(float(response.headers["Retry-After"]), pause=True)
        return response.raise_for_status().text

    async def follow(url: httpx.URL, depth: int) -> None:
        if (robots := url.join("/robots.txt")) not in seen:
            seen.add(robots)
            await pool.submit(read_robots, robots, key=url.netloc, priority=1)
        if url not in seen:
            seen.add(url)
            await pool.submit(visit, url, depth, key=url.netloc, priority=-depth)

    async def read_robots(url: httpx.URL) -> None:
        if delay := re.search(r"(?i)crawl-delay: *([\d.]+)", await get(url)):
            pool.resize(key=url.netloc, limit=2, rate=Rate(1, per=float(delay[1])))

    async def visit(url: httpx.URL, depth: int) -> None:
        began, page = time.monotonic(), await get(url)
        print(f"{began - crawl_began:.3f} {url}", flush=True)
        for link in re.findall(r'href="(.*?)"', page):
            await follow(url.join(link), depth + 1)

    crawl_began = time.monotonic()
    try:
        async with httpx.AsyncClient(trust_env=False) as client, pool:
            await follow(httpx.URL(start), depth=0)
            await pool.join()  # the whole crawl, with the pool still open
    finally:
        stats = pool.stats()
        print(
            f"{stats.succeeded} fetched, {stats.retried} retries, {stats.snoozed} snoozes, ", end=""
        )
        print(f"{stats.failed} failed, {stats.cancelled} cancelled")


async def main(hosts: int, pages: int) -> None:
    async with linked_site(hosts, pages) as start:
        await crawl(start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=3)
    parser.add_argument("--pages", type=int, default=200)
    try:
        asyncpool.run(main(**vars(parser.parse_args())))
    except KeyboardInterrupt:
        raise SystemExit(130) from None

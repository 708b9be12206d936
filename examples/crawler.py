"""A recursive crawl that is polite to each of several hosts. Ctrl-C stops it cleanly."""

import argparse
import re

import httpx
from fakes import linked_site

import asyncpool
from asyncpool import JobTimeout, Pool, Rate, Retry


async def crawl(start: str) -> None:
    seen: set[httpx.URL] = set()
    pool = Pool(
        workers=20,
        key_limit=2,  # for each host: two requests at once,
        key_rate=Rate(20, per=1),  # and twenty a second
        timeout=1,
        retry=Retry(attempts=4, on=(httpx.HTTPError, JobTimeout)),
    )

    async def follow(url: httpx.URL, depth: int) -> None:
        if url not in seen:
            seen.add(url)
            await pool.submit(fetch, url, depth, key=url.netloc, priority=-depth)

    async def fetch(url: httpx.URL, depth: int) -> None:
        response = await client.get(url)
        if response.status_code == 429:
            pool.pause(float(response.headers["Retry-After"]), key=url.netloc)
        response.raise_for_status()
        print(url, flush=True)
        for link in re.findall(r'href="(.*?)"', response.text):
            await follow(url.join(link), depth + 1)

    try:
        async with httpx.AsyncClient(trust_env=False) as client, pool:
            await follow(httpx.URL(start), depth=0)
            await pool.join()  # the whole crawl, with the pool still open
    finally:
        stats = pool.stats()
        print(f"{stats.succeeded} pages, {stats.retried} retries, {stats.failed} failed, ", end="")
        print(f"{stats.cancelled} cancelled")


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

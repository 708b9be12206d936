"""Download, parse on every core, embed, and write to SQLite, in constant memory.

Each stage reads the one before. The parser takes longer to load than a page may take to parse,
so each process loads it once. Each row asks for its own embedding, and those calls go in batches.
"""

import argparse
import json
import logging
import os
import re
import sqlite3
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial

import httpx
from fakes import long_pages

import asyncpool
from asyncpool import Pool, Processes, ResourcePool, batched, coalesce, in_process, in_thread


class Parser:
    def __init__(self) -> None:
        time.sleep(2)  # stands in for reading a model
        self.stop_words = {"the", "saw"}

    def commonest_word(self, html: str) -> tuple[str, int]:
        words = re.sub("<.*?>", " ", html).split()
        return Counter(word for word in words if word not in self.stop_words).most_common(1)[0]


parser: Parser  # in each child process


@contextmanager
def load_parser():
    global parser
    parser = Parser()
    logging.getLogger("pipeline").info("process %d has loaded the parser", os.getpid())
    yield


def parse(html: str) -> tuple[str, int]:
    return parser.commonest_word(html)


@asynccontextmanager
async def connect(path: str):
    with closing(sqlite3.connect(path, check_same_thread=False)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS words (word TEXT, count INTEGER, vector TEXT)")
        yield database


@in_thread
def insert(database: sqlite3.Connection, rows: list[tuple[str, int, str]]) -> None:
    with database:  # one transaction
        database.executemany("INSERT INTO words VALUES (?, ?, ?)", rows)


async def main(pages: int, processes: int | None, path: str) -> None:
    network = Pool(workers=8, timeout=30)

    async def download(url: str) -> str:
        return (await client.get(url)).raise_for_status().text

    @coalesce(size=64, wait=0.1)
    @network.limit(priority=1)
    async def embed(texts: list[str]) -> list[list[float]]:
        logging.getLogger("pipeline").info("embedding %d texts", len(texts))
        return (await client.post(f"{site}/embed", json=texts)).raise_for_status().json()

    async def add_vector(row: tuple[str, int]) -> tuple[str, int, str]:
        return *row, json.dumps(await embed(row[0]))

    async def save(rows: list[tuple[str, int, str]]) -> None:
        async with databases.acquire() as database:
            await insert(database, rows)
        print(f"saved {len(rows)} rows")

    async with (
        long_pages() as site,
        httpx.AsyncClient(trust_env=False) as client,
        Processes(processes, lifespan=load_parser) as cores,
        ResourcePool(partial(connect, path), size=1) as databases,  # SQLite has one writer
        network,
        Pool(workers=2 * cores.count, timeout=1.5) as parsing,  # so that the next page is ready
        Pool(workers=128) as embedding,  # they only wait, for two batches at a time
        Pool(workers=2) as disk,
        network.map(download, (f"{site}/{n}" for n in range(pages)), progress=True) as documents,
        parsing.map(in_process(parse, cores), documents, progress=True) as words,
        embedding.map(add_vector, words) as rows,
    ):
        await disk.for_each(save, batched(rows, 500, timeout=30))


if __name__ == "__main__":  # each process imports this file, and must not run this part
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("--pages", type=int, default=1_200)
    command.add_argument("--processes", type=int, help="one for each CPU, by default")
    command.add_argument("--database", help="a temporary one, by default")
    options = command.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pipeline").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        path = options.database or os.path.join(folder, "words.db")
        asyncpool.run(main(options.pages, options.processes, path))

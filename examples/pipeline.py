"""Download, parse on every core, write. Each stage reads the last, so memory stays constant.

The parser takes longer to load than a page may take to parse. Each process loads it once.
"""

import argparse
import logging
import os
import re
import tempfile
import time
from collections import Counter
from contextlib import contextmanager

import httpx
from loopback import serve

import asyncpool
from asyncpool import Pool, Processes, in_process, in_thread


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


def parse(html: str) -> str:
    word, count = parser.commonest_word(html)
    return f"{word},{count}\n"


async def page(path: str, _: bytes) -> tuple[int, dict[str, str], str]:
    return 200, {}, f"<p>the quick fox saw the {path}</p>" * 5_000


async def main(pages: int, processes: int | None, output) -> None:
    async def download(url: str) -> str:
        return (await client.get(url)).raise_for_status().text

    async with (
        serve(page) as site,
        httpx.AsyncClient(trust_env=False) as client,
        Processes(processes, lifespan=load_parser) as cores,
        Pool(workers=8, timeout=30) as network,
        Pool(workers=2 * cores.count, timeout=1.5) as parsing,  # so that the next page is ready
        Pool(workers=1) as disk,
        network.map(download, (f"{site}/{n}" for n in range(pages)), progress=True) as documents,
        parsing.map(in_process(parse, cores), documents, progress=True) as rows,
    ):
        await disk.for_each(in_thread(output.write), rows, progress=True)


if __name__ == "__main__":  # each process imports this file, and must not run this part
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("--pages", type=int, default=500)
    command.add_argument("--processes", type=int, help="one for each CPU, by default")
    options = command.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pipeline").setLevel(logging.INFO)
    with tempfile.TemporaryFile("w+") as file:
        asyncpool.run(main(options.pages, options.processes, file))
        file.seek(0)
        print(f"wrote {sum(1 for _ in file)} rows")

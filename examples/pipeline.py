"""Download, parse on every core, write. Each stage reads the last, so memory stays constant."""

import argparse
import os
import re
import tempfile
from collections import Counter

import httpx
from loopback import serve

import asyncpool
from asyncpool import Pool, in_process, in_thread


async def page(path: str, _: bytes) -> tuple[int, dict[str, str], str]:
    return 200, {}, f"<p>the quick fox saw the {path}</p>" * 5_000


def parse(html: str) -> str:
    word, count = Counter(re.sub("<.*?>", " ", html).split()).most_common(1)[0]
    return f"{word},{count}\n"


async def main(pages: int, output) -> None:
    async def download(url: str) -> str:
        return (await client.get(url)).raise_for_status().text

    def write(row: str) -> None:
        output.write(row)

    async with (
        serve(page) as site,
        httpx.AsyncClient(trust_env=False) as client,
        Pool(workers=8, timeout=30) as network,
        Pool(workers=os.cpu_count() or 1) as cores,
        Pool(workers=1) as disk,
        network.map(download, (f"{site}/{n}" for n in range(pages)), progress=True) as documents,
        cores.map(in_process(parse), documents, progress=True) as rows,
        disk.map(in_thread(write), rows, progress=True) as written,
    ):
        async for _ in written:
            pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=500)
    with tempfile.TemporaryFile("w+") as file:
        asyncpool.run(main(parser.parse_args().pages, file))
        file.seek(0)
        print(f"wrote {sum(1 for _ in file)} rows")

"""Functions that a journal knows with no `name`, and the calls that they have had."""

import asyncio
import json

from asyncpool import Pool
from tests.helpers import python

calls = []


async def paid(item):
    """Each call gives a result of its own, so that any reuse shows."""
    calls.append(item)
    return len(calls)


async def upper(text):
    calls.append(text)
    if text.startswith("bad"):
        raise ValueError(f"no {text}")
    if text == "hang":
        await asyncio.Event().wait()
    return text.upper()


async def run(fn, items, journal, **options):
    async with Pool() as pool:
        return await pool.map(fn, items, journal=journal, **options)


def command(*arguments):
    return python("-m", "asyncpool", "journal", *arguments)


def counts(path):
    return json.loads(command(path, "--json").stdout)

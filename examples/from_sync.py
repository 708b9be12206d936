"""Run async functions from synchronous code, and from any thread, through an executor."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

from asyncpool import Pool


async def square(number: int) -> int:
    await asyncio.sleep(0.01)
    return number * number


def main() -> None:
    with Pool(workers=4, timeout=5).executor() as executor:  # the loop runs in a thread
        print(executor.options(priority=10).submit(square, 3).result())

        with ThreadPoolExecutor(1) as thread:
            print(thread.submit(lambda: executor.submit(square, 4).result()).result())

        endless = executor.map(square, itertools.count())  # it reads only a little ahead
        print(list(itertools.islice(endless, 5)))


if __name__ == "__main__":
    main()

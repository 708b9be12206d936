"""Use a pool from synchronous code and from other threads, through anyio's blocking portal."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from anyio.from_thread import start_blocking_portal

from asyncpool import Pool


async def square(number: int) -> int:
    await asyncio.sleep(0.01)
    return number * number


def main() -> None:
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Pool(4)) as pool:
        print(portal.call(partial(pool.run, square, 3, priority=10)))  # blocks for the result

        future = portal.start_task_soon(pool.run, square, 4)  # a concurrent.futures.Future
        print(future.result())

        with ThreadPoolExecutor(8) as threads:  # any thread may use the portal
            print(list(threads.map(partial(portal.call, pool.run, square), range(5))))


if __name__ == "__main__":
    main()

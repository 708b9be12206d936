import asyncio
import inspect
import time


async def within(seconds, condition, every=0.1):
    """Whether `condition()`, which may be async, comes true in time."""
    give_up_at = time.monotonic() + seconds
    while True:
        outcome = condition()
        if await outcome if inspect.isawaitable(outcome) else outcome:
            return True
        if time.monotonic() >= give_up_at:
            return False
        await asyncio.sleep(every)

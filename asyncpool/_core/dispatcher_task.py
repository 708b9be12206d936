"""The body of the dispatcher's task. It is apart since coroutines are not compiled."""

import asyncio
from collections.abc import Callable

from asyncpool._core.clock import Clock
from asyncpool._core.standby import Standby


async def run_rounds(do_round: Callable[[float], bool], clock: Clock, standby: Standby) -> None:
    if standby.task is None:
        await asyncio.sleep(0)  # an eager task factory started us inside `submit`
    while True:
        now = clock.now()
        if do_round(now):
            await asyncio.sleep(0)
        elif (bell := standby.fall_asleep(now)) is not None:
            await bell
        else:
            return

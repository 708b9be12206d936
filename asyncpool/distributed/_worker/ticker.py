"""Submits a periodic task's jobs. Every worker does so, and a tick's id makes one job of them."""

import asyncio
from datetime import UTC, datetime
from typing import Final

from asyncpool.distributed._client.options import make_job
from asyncpool.distributed._store.interface import Store
from asyncpool.distributed._store.retries import LogOnce
from asyncpool.distributed.schedules import Schedule
from asyncpool.distributed.tasks import Task, TaskRegistry

LONGEST_SLEEP: Final = 30.0  # the loop's clock stands still while a machine is suspended
TRY_AGAIN_AFTER: Final = 1.0


async def keep_ticking(task: Task, schedule: Schedule, app: TaskRegistry, store: Store) -> None:
    """A schedule that the store has not seen begins now."""
    name = f"{task.name} {schedule.spelling}"
    warning = LogOnce("cannot submit a periodic job", job=task.name)
    while True:
        try:
            last = await store.last_tick(name, otherwise=await store.now())
            while (wait := schedule.next_after(last) - await store.now()) > 0:
                await asyncio.sleep(min(max(wait, 0.001), LONGEST_SLEEP))
            last = await store.last_tick(name, otherwise=last)
            if (tick := schedule.latest(last, await store.now())) is not None:
                await store.submit(
                    await make_job(app, store, task, (), {}, {"id": _id_of(task, tick)})
                )
                await store.note_tick(name, tick)
            warning.reset()
        except Exception as error:
            warning.log(error)
            await asyncio.sleep(TRY_AGAIN_AFTER)


def _id_of(task: Task, tick: float) -> str:
    return f"{task.name[-160:]}@{datetime.fromtimestamp(tick, UTC).isoformat()}"

"""`app.testing()`, on a virtual clock that would show a wait of days."""

import asyncio
from datetime import timedelta

from asyncpool import Retry
from asyncpool.distributed import Submission
from tests.distributed.test_control import Shop
from tests.helpers import logged, now

THREE_DAYS = timedelta(days=3)


async def test_it_lists_what_was_submitted_and_waits_only_for_what_is_due():
    shop = Shop()
    with shop.app.testing() as submitted:
        async with shop.app.connect() as cluster:
            late = await cluster.options(delay=THREE_DAYS).submit(shop.mark, label="late")
            await cluster.submit(shop.mark, "never", after=[late])
            first = await cluster.submit(shop.mark, "first", delay=0.5)
            await cluster.submit(shop.fail, "last", after=[first], retry=Retry(2))
    assert (shop.started, now() < 2) == (["first", "last", "last"], True)
    assert submitted[0] == Submission(
        late.id, shop.mark, (), {"label": "late"}, "default", {"delay": THREE_DAYS}
    )
    assert [each.args for each in submitted[1:]] == [("never",), ("first",), ("last",)]
    async with shop.app.connect() as cluster:
        await cluster.submit(shop.mark, "outside a test", delay=500)
    assert (len(submitted), shop.started[-1]) == (4, "outside a test")


async def test_a_task_that_awaits_a_distant_job_is_not_waited_for():
    shop = Shop()

    @shop.app.task
    async def parent():
        await asyncio.sleep(10)
        await shop.app.current_job().cluster.run(shop.mark, "child", delay=THREE_DAYS)

    with shop.app.testing() as submitted:
        async with shop.app.connect() as cluster:
            await cluster.submit(parent)
    assert ([each.task for each in submitted], shop.started) == ([parent, shop.mark], [])
    assert 10 < now() < 15


async def test_ticks_are_not_listed_and_a_long_wait_outside_a_test_is_explained(caplog):
    shop = Shop()

    @shop.app.task(every=1)
    async def poll():
        shop.started.append("tick")

    async with shop.app.connect() as cluster:
        with shop.app.testing() as submitted:
            await asyncio.sleep(3)
        await cluster.submit(shop.mark, "late", delay=1000)
    assert (submitted, shop.started[0], shop.started[-1]) == ([], "tick", "late")
    assert len(logged(caplog, "use app.testing()")) == 1


def test_synchronous_code_is_tested_alike():
    shop = Shop()
    with shop.app.testing() as submitted, shop.app.connect_sync():
        for delay in 0, THREE_DAYS:
            shop.app.connect_sync().submit(shop.mark, str(delay), delay=delay)
    assert (len(submitted), shop.started) == (2, ["0"])

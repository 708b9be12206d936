import asyncio
import gc
import random
from contextlib import asynccontextmanager, nullcontext

import anyio
import pytest

from asyncpool import JobTimeout, Pool, PoolClosed, ResourcePool, Retry, checkpoint, current_job
from tests.helpers import (
    CountingCalls,
    assert_at_rest,
    assert_no_tasks,
    deaf,
    future,
    logged,
    nap,
    now,
    quiet,
)


class Browsers:
    """Each is a number. Opening fails for those in `broken`."""

    def __init__(self, opening=0, closing=0, broken=()):
        self.opening, self.closing, self.broken = opening, closing, broken
        self.begun, self.alive, self.peak = 0, 0, 0
        self.opened, self.closed = [], []

    @asynccontextmanager
    async def __call__(self):
        number, self.begun, task = self.begun, self.begun + 1, asyncio.current_task()
        self.alive += 1
        self.peak = max(self.peak, self.alive)
        try:
            with anyio.CancelScope():  # which must be left in the task that entered it
                await asyncio.sleep(self.opening)
                if number in self.broken:
                    raise OSError(number)
                assert current_job() is None
                self.opened.append(number)
                yield number
                await asyncio.sleep(self.closing)
                assert asyncio.current_task() is task
                self.closed.append(number)
        finally:
            self.alive -= 1


async def use(resources, seconds=1, error=None):
    async with resources.acquire() as number:
        await asyncio.sleep(seconds)
        if error is not None:
            raise error
    return number


async def test_they_open_on_demand_are_reused_and_are_closed_at_the_end():
    browsers = Browsers()
    async with ResourcePool(browsers, size=3) as resources, Pool() as pool:
        assert [await use(resources) for _ in range(3)] == [0, 0, 0]
        assert set(await pool.map(use, [resources] * 9)) == {0, 1, 2}
    assert now() == pytest.approx(6)
    assert sorted(browsers.closed) == [0, 1, 2]
    assert_no_tasks()


async def test_one_is_replaced_after_max_uses_and_closed_after_max_idle():
    browsers = Browsers(closing=1)
    async with ResourcePool(browsers, size=1, max_uses=2, max_idle=5) as resources:
        assert await asyncio.gather(*(use(resources) for _ in range(5))) == [0, 0, 1, 1, 2]
        await asyncio.sleep(5.5)
        assert browsers.closed == [0, 1]
        await asyncio.sleep(1)
        assert (browsers.closed, browsers.peak) == ([0, 1, 2], 1)


async def test_a_trickle_of_work_lets_the_spare_ones_time_out():
    browsers = Browsers()
    async with ResourcePool(browsers, size=3, max_idle=5) as resources:
        await asyncio.gather(*(use(resources) for _ in range(3)))
        for _ in range(9):
            await use(resources)
        assert len(browsers.closed) == 2


@pytest.mark.parametrize(
    ("discard_on", "error", "is_replaced"),
    [
        ((), KeyError(), False),
        (OSError, KeyError(), False),
        (Exception, KeyError(), True),
        (lambda error: error.args == (1,), KeyError(1), True),
        (lambda error: 1 / 0, KeyError(), True),
        ((), TimeoutError(), True),
    ],
)
async def test_which_errors_spoil_one(discard_on, error, is_replaced):
    async with ResourcePool(Browsers(), size=1, discard_on=discard_on) as resources:
        with pytest.raises(type(error)):
            await use(resources, 1, error)
        assert await use(resources) == is_replaced


async def test_a_borrower_that_times_out_is_retried_on_a_new_one():
    async def job():
        return await use(resources, 9 if current_job().attempts == 1 else 0)

    async with ResourcePool(Browsers(), size=1) as resources, Pool(timeout=1) as pool:
        assert await pool.run(job, retry=Retry()) == 1


async def test_a_failure_to_open_goes_to_one_borrower(caplog):
    async with ResourcePool(Browsers(1, broken={0}), size=1) as resources:
        first, second = await asyncio.gather(use(resources), use(resources), return_exceptions=True)
    assert (type(first), second, logged(caplog)) == (OSError, 1, [])


async def test_a_failure_that_no_borrower_waits_for_is_logged(caplog):
    async with ResourcePool(Browsers(2, broken={0}), size=1) as resources:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(use(resources), 1)
        await asyncio.sleep(2)
    assert [record.exc_info[0] for record in logged(caplog, "resource failed")] == [OSError]


async def test_opening_and_closing_have_limits(caplog):
    browsers = Browsers(opening=9, closing=9)
    async with ResourcePool(browsers, size=1, startup=2, cleanup=3) as resources:
        with pytest.raises(TimeoutError, match=r"opening Browsers\(\) took over startup=2 s"):
            await use(resources)
        browsers.opening = 0
        await use(resources)
    assert (now(), browsers.alive) == (pytest.approx(6), 0)
    assert "cleanup=3" in str(logged(caplog)[0].exc_info[1])


async def test_waiters_go_by_priority_and_their_clocks_stop():
    async def job(label):
        async with resources.acquire():
            order.append(label)
            await asyncio.sleep(1)

    order = []
    async with ResourcePool(Browsers(opening=5), size=1) as resources, Pool(timeout=1.5) as pool:
        jobs = [await pool.submit(job, n, priority=n % 3) for n in range(6)]
        await quiet()
        jobs[3].priority = 9
        with pytest.raises(JobTimeout, match="deadline"):
            await pool.run(job, "late", deadline=2)
    assert order == [3, 2, 5, 1, 4, 0]
    assert pool.stats().succeeded == 6


@pytest.mark.parametrize("kinds", [1, 2])
async def test_a_ring_of_waits_raises_in_the_newest(kinds):
    async def both(held, wanted):
        async with held.acquire():
            await asyncio.sleep(1)
            return await use(wanted)

    async with ResourcePool(Browsers(), 3 - kinds) as one, ResourcePool(Browsers(), 1) as two:
        other = two if kinds == 2 else one
        outcomes = await asyncio.gather(both(one, other), both(other, one), return_exceptions=True)
    assert sorted(type(each).__name__ for each in outcomes) == ["RuntimeError", "int"]


async def test_a_hung_loan_keeps_its_jobs_clock_running():
    async with ResourcePool(Browsers(), size=1) as resources, Pool(timeout=5) as pool:
        with pytest.raises(JobTimeout):
            await pool.run(lambda: asyncio.gather(use(resources, 99), use(resources, 99)))
    assert now() == pytest.approx(5)


async def test_a_holder_that_gave_way_goes_on_when_the_urgent_job_needs_its_resource():
    async def holder():
        async with resources.acquire():
            for _ in range(5):
                await asyncio.sleep(1)
                await checkpoint()

    async with ResourcePool(Browsers(), size=1) as resources, Pool(1) as pool:
        await pool.submit(holder)
        await asyncio.sleep(0.5)
        assert await pool.run(use, resources, priority=1) == 0
    assert_at_rest(pool)


async def test_an_opening_that_hangs_does_not_hold_up_later_borrowers():
    browsers = Browsers(opening=500)
    async with ResourcePool(browsers, size=2) as resources:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(use(resources), 1)
        browsers.opening = 0
        assert await use(resources) == 1
    assert (now(), browsers.alive) == (pytest.approx(2), 0)


@pytest.mark.parametrize("trouble", ["in use", "opening", "deadline"])
async def test_an_unread_failure_is_logged_when_its_handle_is_dropped(trouble, caplog):
    async def job():
        current_job().stack()
        await use(resources, 0, KeyError())

    browsers = Browsers(2, broken={0} if trouble == "opening" else ())
    gc.disable()
    try:
        async with ResourcePool(browsers, size=1, max_idle=99) as resources, Pool() as pool:
            await pool.submit(job, timeout=9, deadline=1 if trouble == "deadline" else None)
            await asyncio.sleep(3)
            assert len(logged(caplog, "nobody read it")) == 1
    finally:
        gc.enable()


async def test_a_holder_can_await_a_child_while_waiters_fill_the_workers():
    async def parent():
        async with resources.acquire():
            await asyncio.sleep(1)
            return await pool.run(nap, 1, "child")

    browsers = Browsers()
    async with ResourcePool(browsers, size=1) as resources, Pool(3) as pool:
        assert await asyncio.gather(*(pool.run(parent) for _ in range(5))) == ["child"] * 5
    assert browsers.peak == 1
    assert_at_rest(pool)


async def test_one_that_breaks_by_itself_is_replaced(caplog):
    @asynccontextmanager
    async def with_heartbeat():
        async def heartbeat():
            await asyncio.sleep(2)
            raise OSError

        async with asyncio.TaskGroup() as group:
            task = group.create_task(heartbeat())
            yield object()
            task.cancel()

    async with ResourcePool(with_heartbeat, size=1) as resources:
        first = await use(resources, 1)
        await asyncio.sleep(2)
        assert await use(resources, 1) is not first
    assert len(logged(caplog, "resource failed")) == 1


async def test_leaving_the_block_serves_the_waiters_and_refuses_newcomers():
    async with ResourcePool(Browsers(), size=1) as resources:
        users = [asyncio.create_task(use(resources)) for _ in range(3)]
        await quiet()
    assert [user.result() for user in users] == [0, 0, 0]
    with pytest.raises(PoolClosed, match="enter it before the pool"):
        await use(resources)


async def test_after_an_error_waiters_are_refused_and_a_borrower_gets_the_clean_up_time():
    browsers = Browsers()
    with pytest.raises(KeyError):
        async with ResourcePool(browsers, size=1, cleanup=3) as resources:
            holder, waiter = (asyncio.create_task(use(resources, 9)) for _ in range(2))
            await quiet()
            raise KeyError
    assert (browsers.closed, now()) == ([0], pytest.approx(3, abs=0.01))
    assert (type(waiter.exception()), await holder) == (PoolClosed, 0)


async def test_one_that_will_not_close_is_abandoned(caplog):
    @asynccontextmanager
    async def stubborn():
        yield
        await deaf(release)

    release = future()
    async with ResourcePool(stubborn, size=1, cleanup=1) as resources:
        await use(resources, 0)
    assert logged(caplog, "would not close")
    release.set_result(None)
    await quiet()


@pytest.mark.parametrize("seed", range(30))
async def test_each_is_closed_once_whatever_is_cancelled(seed, caplog):
    async def block():
        async with ResourcePool(browsers, 3, max_uses=4, max_idle=1, discard_on=KeyError) as them:
            async with Pool(8, timeout=1.5) as pool:
                for _ in range(60):
                    error = rng.choice([None, None, KeyError(), OSError()])
                    seconds, priority = rng.choice([0, 0.5, 1, 2]), rng.randrange(3)
                    jobs.append(await pool.submit(use, them, seconds, error, priority=priority))
                    await asyncio.sleep(rng.choice([0, 0, 0.5]))
                    if rng.random() < 0.3:
                        rng.choice(jobs[-9:]).cancel()

    rng, jobs = random.Random(seed), []
    browsers = Browsers(rng.choice([0, 0.5]), rng.choice([0, 0.5]), broken={2, 5})
    task = asyncio.create_task(block())
    for _ in range(seed % 3):
        asyncio.get_running_loop().call_later(rng.randrange(1, 40) / 2, task.cancel)
    await asyncio.wait([task])
    assert task.cancelled() or task.result() is None
    assert all(job.done() for job in jobs)
    assert (len(set(browsers.closed)), browsers.alive) == (len(browsers.closed), 0)
    if seed % 3 < 2:  # a second cancellation cuts closing short
        assert sorted(browsers.closed) == sorted(browsers.opened)
    assert browsers.peak <= 3
    assert not logged(caplog, "would not close")


async def test_misuse_is_named():
    for arguments, kind, text in [
        ((Browsers(), 0), ValueError, "size must be at least 1"),
        ((Browsers()(), 1), TypeError, r"not load\(\)"),
        ((None, 1), TypeError, "must be a function"),
    ]:
        with pytest.raises(kind, match=text):
            ResourcePool(*arguments)
    with pytest.raises(RuntimeError, match="enter the ResourcePool first"):
        await use(ResourcePool(Browsers(), 1))
    async with ResourcePool(nap, 1) as resources:
        with pytest.raises(TypeError, match="returned coroutine, not an async context manager"):
            await use(resources)
    async with ResourcePool(nullcontext, 1) as resources, resources.acquire():
        with pytest.raises(RuntimeError, match="could never end"):
            await use(resources)
        with pytest.raises(RuntimeError, match="entered already"):
            await resources.__aenter__()


async def test_the_work_grows_in_line_with_the_size():
    async def calls_for(size):
        async def use():
            async with resources.acquire():
                await asyncio.sleep(1)

        with CountingCalls() as counted:
            async with ResourcePool(Browsers(closing=1), size) as resources:
                await asyncio.gather(*(use() for _ in range(2 * size)))
        return counted.calls

    assert await calls_for(400) < 4.2 * await calls_for(100)

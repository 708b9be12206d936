"""Submitting, and the handle that comes back."""

import asyncio
import contextvars
import dataclasses
import functools
import gc
import weakref

import pytest

from asyncpool import JobCancelled, JobState, Pool, Retry, current_job
from tests.helpers import (
    CountingCalls,
    Trace,
    assert_at_rest,
    boom,
    echo,
    forever,
    nap,
    now,
    quiet,
    steps,
)


async def test_a_job_reports_its_life():
    async with Pool(1) as pool:
        await pool.submit(nap, 2)
        job = await pool.submit(nap, 3, "x", name="second")
        assert (job.state, job.started_at, job.attempts) == (JobState.QUEUED, None, 0)
        assert repr(job) == "<Job 'second' queued>"
        with pytest.raises(asyncio.InvalidStateError):
            job.result()
        await asyncio.sleep(2.5)
        assert job.state is JobState.RUNNING
        assert pool.jobs() == [job]
        assert await job == await job == job.result() == "x"
    assert (job.submitted_at, job.started_at, job.finished_at) == (0, 2, 5)
    assert (job.args, job.attempts, job.lane, job.exception()) == ((3, "x"), 1, "default", None)
    assert job.state is JobState.SUCCEEDED
    assert not job.cancel()


async def test_any_callable_that_returns_an_awaitable():
    class Client:
        async def __call__(self, value):
            return value

        async def get(self, value):
            return value

    def gives_future(value):
        future = asyncio.get_running_loop().create_future()
        future.set_result(value)
        return future

    async with Pool() as pool:
        for fn, name in [
            (Client(), "Client"),
            (Client().get, "Client.get"),
            (functools.partial(nap, 1), "nap"),
            (gives_future, "gives_future"),
        ]:
            job = await pool.submit(fn, 7)
            assert job.name.endswith(name)
            assert await job == 7
            assert job.name.endswith(name)


async def test_a_plain_function_or_wrong_arguments_fail_only_their_job():
    async with Pool(1) as pool:
        with pytest.raises(TypeError, match=r"returned int.*in_thread"):
            await pool.run(len, "abc", retry=Retry())
        assert pool.stats().retried == 0
        with pytest.raises(TypeError, match="positional argument"):
            await pool.run(echo, 1, 2)
        assert await pool.run(echo, 1) == 1


async def test_higher_priority_first_and_equal_ones_in_order():
    trace = Trace()
    async with Pool(1) as pool:
        for label, priority in [("a", 11), ("b", 88), ("c", 66), ("d", 88), ("e", -0.5), ("f", 11)]:
            await pool.submit(trace, label, priority=priority)
    assert trace.order == list("bdcafe")


async def test_a_changed_priority_keeps_the_submission_order_among_equals():
    trace = Trace()
    async with Pool(1) as pool:
        a, b, _, d = [pool.submit_nowait(trace, label) for label in "abcd"]
        d.priority = 5
        a.priority = -1
        b.priority = 9
        b.priority = 0
        assert d.priority == 5
    assert trace.order == list("dbca")


async def test_gather_wait_wait_for_and_as_completed():
    async with Pool() as pool:
        jobs = [await pool.submit(nap, n, n) for n in (3, 1, 2)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(jobs[0], 0.5)
        done, pending = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
        assert (done, len(pending)) == ({jobs[1]}, 2)
        assert [await job for job in asyncio.as_completed(jobs)] == [1, 2, 3]
        assert await asyncio.gather(*jobs) == [3, 1, 2]


async def test_every_waiter_gets_the_jobs_own_exception():
    async with Pool() as pool:
        job = await pool.submit(boom, "x", 1)
        errors = await asyncio.gather(job, job, return_exceptions=True)
    assert errors == [job.exception()] * 2
    assert isinstance(errors[0], ValueError)
    assert job.state is JobState.FAILED


@pytest.mark.parametrize("loop_steps", range(5))
async def test_cancel_at_any_step_raises_an_ordinary_exception(loop_steps):
    async with Pool() as pool:
        job = pool.submit_nowait(forever)
        await steps(loop_steps)
        assert job.cancel()
        with pytest.raises(JobCancelled):
            await job
        assert job.cancelled()
        assert isinstance(job.exception(), Exception)
        assert_at_rest(pool)


async def test_who_cancels_the_job():
    async with Pool() as pool:
        kept, via_future = await pool.submit(nap, 5, "kept"), await pool.submit(forever)
        waiters = [
            asyncio.ensure_future(kept),
            via_future.as_future(),
            asyncio.create_task(pool.run(forever)),
        ]
        await quiet()
        for waiter in waiters:
            waiter.cancel()
        assert await kept == "kept"
        assert via_future.cancelled()
        assert pool.stats().cancelled == 2


async def test_as_future_carries_the_outcome():
    async with Pool() as pool:
        job = await pool.submit(nap, 1, "x")
        assert await job.as_future() == await job.as_future() == "x"
        with pytest.raises(ValueError):
            await (await pool.submit(boom)).as_future()


async def test_a_value_returned_after_cancellation_wins_and_holds_the_worker():
    async def stubborn():
        try:
            await forever()
        except asyncio.CancelledError:
            return await nap(2, "saved")

    async with Pool(1) as pool:
        job, following = await pool.submit(stubborn), await pool.submit(echo)
        await quiet()
        job.cancel()
        await asyncio.sleep(1)
        job.cancel()
        assert await job == "saved"
    assert following.started_at == pytest.approx(2)


async def test_done_callbacks():
    calls = []
    async with Pool(on_done=lambda job: calls.append("pool")) as pool:
        job = await pool.submit(nap)
        for _ in range(2):
            job.add_done_callback(calls.append)
            job.add_done_callback(print)
        assert job.remove_done_callback(print) == 2
        await job
        assert job.remove_done_callback(print) == 0
        job.add_done_callback(calls.append)
        await quiet()
    assert calls == ["pool", job, job, job]


async def test_removing_a_callback_does_not_look_at_all_the_others():
    async def calls_for_each_wait(count):
        async with Pool() as pool:
            job = await pool.submit(nap, 5)
            with CountingCalls() as counter:
                await asyncio.gather(*(asyncio.wait([job], timeout=1) for _ in range(count)))
        return counter.calls / count

    assert await calls_for_each_wait(500) < 1.2 * await calls_for_each_wait(50)


async def test_a_callback_need_not_be_hashable():
    @dataclasses.dataclass
    class Note:
        text: str

        def __call__(self, job):
            calls.append(self.text)

    calls = []
    async with Pool() as pool:
        job = await pool.submit(nap)
        for text in "abb":
            job.add_done_callback(Note(text))
        assert job.remove_done_callback(Note("b")) == 2
    await quiet()
    assert calls == ["a"]


async def test_current_job_reaches_child_tasks_until_the_job_ends():
    async def look(after=0):
        await asyncio.sleep(after)
        return current_job()

    async def parent():
        return current_job(), await asyncio.create_task(look()), asyncio.create_task(look(1))

    async with Pool(1) as pool:
        job = await pool.submit(parent)
        own, childs, straggler = await job
        await pool.submit(nap, 5)
        assert (own, childs, await straggler, current_job()) == (job, job, None, None)


async def test_each_attempt_gets_a_copy_of_the_given_context_and_the_name():
    var, seen = contextvars.ContextVar("var"), []
    context = contextvars.Context()
    context.run(var.set, "given")

    async def job():
        seen.append((var.get(), asyncio.current_task().get_name()))
        var.set("changed")
        await boom()

    async def named():
        await asyncio.sleep(0)
        await job()

    async with Pool() as pool:
        with pytest.raises(ValueError):
            await pool.run(named, context=context, name="n", retry=Retry(2))
    assert seen == [("given", "n")] * 2
    assert dict(context) == {var: "given"}


async def test_the_pool_keeps_nothing_of_a_finished_job():
    class Big:
        pass

    async with Pool(timeout=100) as pool:
        await pool.submit(nap, 50)
        value = Big()
        ref = weakref.ref(value)
        gc.disable()
        try:
            await pool.run(nap, 1, value)
            del value
            await quiet()
            assert ref() is None
        finally:
            gc.enable()
        assert now() < 2

"""Steps, sleeps and messages."""

import asyncio
import gc
import os
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Self
from zoneinfo import ZoneInfo

import anyio
import pytest
from pydantic import SecretStr

from asyncpool import JobCancelled, JobState, Lane, Retry, Snooze, in_process, in_thread
from asyncpool.distributed import App, JobNotFound, RemoteError
from tests.distributed import mail
from tests.distributed.conftest import command, eventually, sql, until
from tests.distributed.test_unique import transaction
from tests.helpers import boom, echo, forever, logged, nap, now
from tests.rig.proxy import Proxy

in_real_time = pytest.mark.one_real_loop
DAY = 86_400


@dataclass
class Approval:
    ok: bool
    at: datetime | None = None

    @classmethod
    async def refused(cls) -> Self:
        return cls(False)


class Flow:
    """An app with one task, which gives its `RunningJob` to `body`."""

    def __init__(self, body, lane=None, **settings):
        self.app = app = App("flow", lanes={"default": lane or Lane()}, **settings)
        self.body, self.runs, self.done = body, [], []

        @app.task
        async def task(*args):
            self.runs.append(now())
            return await self.body(app.current_job(), *args)

        self.task = task

    @property
    def starts(self):
        return [round(at - self.runs[0]) for at in self.runs]

    async def do(self, label, seconds=0):
        await asyncio.sleep(seconds)
        self.done.append(label)
        return label

    async def result(self, url="memory://", **options):
        async with self.app.connect(url, workers=5) as cluster:
            return await cluster.run(self.task, **options)

    async def parked(self, job, runs=1):
        async def check():
            has_run = len(self.runs) >= runs
            return has_run and (status := await job.status()).state is JobState.QUEUED and status

        return await eventually(check)


async def approve(ok: bool) -> Approval:
    return Approval(ok, datetime(2027, 3, 1, tzinfo=ZoneInfo("Europe/Paris")))


def pids() -> tuple[int, int]:
    return os.getpid(), os.getppid()


# On a virtual clock


async def test_a_wait_holds_no_worker_key_place_attempt_or_timeout():
    async def body(run, label):
        await run.step("first", flow.do, f"{label}1", 4)
        try:
            await run.sleep("nap", timedelta(minutes=10))
        finally:
            flow.done.append("finally")
        return await run.step("second", flow.do, f"{label}2", 4), run.attempt

    flow, outcomes = Flow(body, Lane(key_limit=1), timeout=5), []
    flow.app.add_observer(lambda report: outcomes.append(report.outcome))
    async with flow.app.connect(workers=1) as cluster:
        jobs = [await cluster.submit(flow.task, label, key="k") for label in "ab"]
        assert await asyncio.gather(*jobs) == [["a2", 1], ["b2", 1]]
    assert flow.done == ["a1", "finally", "b1", "finally", "finally", "a2", "finally", "b2"]
    assert (flow.starts, outcomes) == ([0, 4, 604, 608], ["snoozed"] * 2 + ["succeeded"] * 2)


async def test_a_waiting_job_keeps_its_turn_under_key_order():
    async def body(run, label):
        await run.sleep("nap", 10)
        await run.step("do", flow.do, label)

    flow = Flow(body, Lane(key_order=True))
    async with flow.app.connect() as cluster:
        for label in "ab":
            await cluster.submit(flow.task, label, key="k")
    assert (flow.done, flow.starts) == (["a", "b"], [0, 10, 10, 20])


async def test_the_name_alone_identifies_a_step():
    async def body(run):
        names = "abc" if run.attempt == 1 else "dcba"
        steps = (run.step(name, flow.do, f"{name}{run.attempt}") for name in names)
        values = await asyncio.gather(*steps)
        return values if run.attempt == 2 else await boom()

    flow = Flow(body, retry=Retry(attempts=2))
    assert await flow.result() == ["d2", "c1", "b1", "a1"]
    assert flow.done == ["a1", "b1", "c1", "d2"]


async def test_branches_go_on_beside_a_wait_however_deeply_they_nest():
    async def branch(run, depth):
        if depth:
            async with asyncio.TaskGroup() as group:
                group.create_task(branch(run, depth - 1))
            await asyncio.gather(run.step(f"{depth}", flow.do, depth))
            await run.report(depth)

    async def work(run):
        await branch(run, 6)
        await run.cluster.run(child, id="child")
        await run.step("last", flow.do, "last")

    flow = Flow(lambda run: asyncio.gather(run.sleep("nap", 100), work(run)))
    child = flow.app.task(name="child")(nap)
    await flow.result()
    assert (flow.done, flow.starts) == ([1, 2, 3, 4, 5, 6, "last"], [0, 100])


@pytest.mark.parametrize("call", ["run", "batch", "for"])
async def test_a_branch_that_awaits_other_jobs_is_not_cut_off_while_it_regains_a_worker(call):
    async def ask(run):
        if call == "run":
            await run.cluster.run(child, 1)
        else:
            batch = await run.cluster.submit_many(child, [1])
            await batch if call == "batch" else [job async for job in batch]
        await run.step("ask", flow.do, "asked")

    flow = Flow(lambda run: asyncio.gather(run.receive("reply"), ask(run)))
    child = flow.app.task(name="child")(nap)
    async with flow.app.connect(workers=1) as cluster:
        await cluster.submit(flow.task)
        await cluster.submit(child, 5, delay=0.5)
    assert flow.done == ["asked"]


@pytest.mark.parametrize("seconds", [9, 11])
async def test_a_task_that_has_left_a_wait_behind_gets_ten_seconds(seconds, caplog):
    async def body(run):
        with suppress(TimeoutError):
            await asyncio.gather(run.receive("a", timeout=100), run.receive("b", timeout=200))
        await flow.do("reminded", seconds)

    flow = Flow(body)
    await flow.result()
    assert (flow.done, flow.starts) == (["reminded"], [0, 100] if seconds == 9 else [0, 100, 200])
    assert len(logged(caplog, "cutting off a task for a wait that it does not await")) == (
        seconds == 11
    )


@pytest.mark.parametrize("way", ["task", "wait", "wait_for", "group", "anyio"])
async def test_a_job_is_handed_back_as_soon_as_its_task_awaits_a_wait(way):
    async def body(run):
        sleeping = asyncio.create_task(run.sleep("nap", 100))
        await asyncio.sleep(1)

        async def join():
            await sleeping

        if way == "group":
            async with asyncio.TaskGroup() as group:
                group.create_task(join())
        elif way == "anyio":
            async with anyio.create_task_group() as group:
                group.start_soon(join)
        elif way == "wait_for":
            await asyncio.wait_for(join(), DAY)
        await (asyncio.wait([sleeping]) if way == "wait" else sleeping)

    flow = Flow(body, timeout=1.5)
    await flow.result()
    assert flow.starts == [0, 100]


async def test_waits_end_on_time_while_a_step_runs():
    async def after(wait, label):
        with suppress(TimeoutError):
            await wait
        flow.done.append((label, round(now() - flow.runs[0])))

    async def body(run):
        await asyncio.gather(
            run.step("long", nap, 60),
            after(run.sleep("nap", 10), "nap"),
            after(run.receive("sent"), "sent"),
            after(run.receive("late", timeout=30), "late"),
        )

    flow = Flow(body)
    async with flow.app.connect() as cluster:
        job = await cluster.submit(flow.task)
        await asyncio.sleep(20)
        assert await job.send("sent")
    assert (flow.done, flow.starts) == ([("nap", 10), ("sent", 20), ("late", 30)], [0])


async def test_only_an_awaited_message_wakes_a_job():
    async def body(run):
        abandoned = asyncio.create_task(run.receive("abandoned"))
        await run.step("a", nap, 1)
        abandoned.cancel()
        await run.receive("first")
        if run.attempt == 1:
            raise ValueError
        return await asyncio.gather(run.receive("second"), run.receive("early"))

    flow = Flow(body, retry=Retry(attempts=2, backoff=20, jitter=False))
    async with flow.app.connect() as cluster:
        job = await cluster.submit(flow.task, delay=10)
        for name in "early", "abandoned", "other", "first", "second":
            assert await job.send(name, name)
            await asyncio.sleep(15)
        assert await job == ["second", "early"]
    assert flow.starts == [0, 35, 55]


async def test_a_timeout_replays_as_one_and_shuts_out_its_message():
    async def body(run):
        try:
            answer = await run.receive("approval", timeout=100)
        except TimeoutError:
            answer = "none"
        await run.sleep("nap", 100)
        if run.attempt == 1 and "failed" not in flow.done:
            await boom(await flow.do("failed"))
        return answer

    flow = Flow(body)
    async with flow.app.connect() as cluster:
        job = await cluster.submit(flow.task)
        await asyncio.sleep(150)
        assert not await job.send("approval", "late")
        with pytest.raises(RemoteError, match="failed"):
            await job
        assert await job.retry()
        assert await job == "none"
    assert flow.starts == [0, 100, 200, 200]


@pytest.mark.parametrize("way", ["plain", "group", "cause"])
async def test_a_retry_reopens_the_timeout_that_failed_the_job(way):
    async def body(run):
        await run.step("charge", flow.do, "charge")
        receiving = run.receive("approval", timeout=100)
        if way == "group":
            async with asyncio.TaskGroup() as group:
                receiving = group.create_task(receiving)
        try:
            return await receiving
        except TimeoutError as error:
            if way == "cause":
                raise LookupError from error
            raise

    flow = Flow(body, retry=Retry(attempts=2, backoff=0))
    async with flow.app.connect() as cluster:
        job = await cluster.submit(flow.task)
        with pytest.raises(RemoteError) as caught:
            await job
        assert "'approval' did not come in time" in caught.value.traceback
        assert not await job.send("approval", "too late")
        assert await job.retry()
        await asyncio.sleep(90)
        assert await job.send("approval", "yes")
        assert await job == "yes"
    assert (flow.done, flow.starts) == (["charge"], [0, 100, 100, 100, 190])


@in_real_time
@pytest.mark.parametrize("way", ["gather", "group"])
async def test_one_retry_reopens_all_the_timeouts_that_no_step_has_followed(shared_sql_url, way):
    async def body(run):
        with suppress(TimeoutError):
            await run.receive("caught", timeout=0)
            return "another branch"
        await run.step("escalate", flow.do, "escalate")
        await asyncio.sleep(0.01)  # for the store's clock to move
        waits = [run.receive(name, timeout=timeout) for name in ("early", "a", "b", "c")]
        if way == "gather":
            return await asyncio.gather(*waits)
        async with asyncio.TaskGroup() as group:
            waits = [group.create_task(wait) for wait in waits]
        return [wait.result() for wait in waits]

    flow, timeout = Flow(body), 0.1
    async with flow.app.connect(shared_sql_url, workers=1) as cluster:
        await cluster.pause("default")
        job = await cluster.submit(flow.task)
        assert await job.send("early", "kept")
        await cluster.resume("default")
        with pytest.raises(RemoteError):
            await job
        timeout = DAY
        runs = len(flow.runs)
        assert await job.retry()
        await flow.parked(job, runs + 1)
        assert not await job.send("caught")
        assert [await job.send(name, name) for name in "abc"] == [True] * 3
        assert await job == ["kept", "a", "b", "c"]
    assert flow.done == ["escalate"]


@pytest.mark.parametrize("further", ["step", "sleep", "receive", "pending"])
@pytest.mark.parametrize("cause", [boom, forever])
async def test_nothing_follows_a_step_that_raised_or_was_cancelled(further, cause):
    async def body(run):
        pending = further == "pending" and asyncio.create_task(run.sleep("nap", DAY))
        with suppress(ValueError, TimeoutError):
            async with asyncio.timeout(1):
                await run.step("risky", cause)
        arguments = {"step": [echo], "sleep": [1]}.get(further, [])
        await (pending or getattr(run, further)("next", *arguments))

    with pytest.raises(RemoteError, match=r"RuntimeError: step 'risky' .* inside the step"):
        await Flow(body).result()


async def test_steps_that_a_failed_gather_leaves_are_stored_or_cancelled():
    async def fail_once(attempt):
        if attempt == 1:
            raise Snooze(1) if len(flow.runs) == 1 else ValueError

    async def body(run):
        stuck = forever if len(flow.runs) == 1 else echo
        slow = run.step("slow", flow.do, "slow", 10)
        await asyncio.gather(run.step("a", fail_once, run.attempt), slow, run.step("stuck", stuck))

    flow = Flow(body, retry=Retry(attempts=2, backoff=0))
    await flow.result()
    assert (flow.done, flow.starts) == (["slow"], [0, 31, 31])


async def test_a_timeout_that_ends_a_leftover_step_hides_no_error():
    flow = Flow(lambda run: asyncio.gather(run.step("a", forever), boom(after=1)), timeout=5)
    with pytest.raises(RemoteError, match="ValueError: boom"):
        await flow.result()


async def test_a_parked_task_takes_no_step_and_its_return_is_ignored():
    async def body(run):
        with suppress(asyncio.CancelledError):
            try:
                await run.sleep("nap", 50)
            finally:
                await run.step("release", flow.do, round(now() - flow.runs[0]))
            return "woken"
        return "swallowed"

    flow = Flow(body)
    assert (await flow.result(), flow.done) == ("woken", [50])


async def test_a_timeout_takes_no_step_in_a_finally_block():
    async def body(run):
        try:
            await run.step("slow", forever)
        finally:
            await run.step("release", flow.do, "release")

    flow = Flow(body, timeout=1)
    with pytest.raises(RemoteError, match="JobTimeout"):
        await flow.result()
    assert flow.done == []


@pytest.mark.parametrize("wait", ["sleep", "receive"])
async def test_a_waiting_job_can_be_ended(wait):
    flow = Flow(lambda run: run.sleep("x", DAY) if wait == "sleep" else run.receive("x"))
    async with flow.app.connect() as cluster:
        began = now()
        with pytest.raises(RemoteError, match="JobTimeout"):
            await cluster.run(flow.task, deadline=100, expires=10)
        assert round(now() - began) == 100
        cancelled, purged = [await cluster.submit(flow.task) for _ in range(2)]
        status = await flow.parked(purged, runs=3)
        assert (status.attempts, status.ready_at is None) == (0, wait == "receive")
        assert (await cluster.stats()).lanes["default"].delayed == 2
        assert (await cancelled.cancel(), await cluster.purge("default")) == (True, 1)
        for job in cancelled, purged:
            with pytest.raises(JobCancelled):
                await job
            assert not await job.send("x")
    assert len(flow.runs) == 3


async def test_values_come_back_by_their_hints_on_the_first_run_too():
    async def pair():
        return 1, 2

    async def body(run):
        values = await run.step("a", partial(approve, ok=True)), await run.step("b", pair)
        assert await run.step("method", Approval.refused) == Approval(False)
        flow.done.append((*values, await run.receive("c", Approval | None)))
        await run.sleep("nap", 1)

    flow, approval = Flow(body), await approve(True)
    async with flow.app.connect() as cluster:
        await (await cluster.submit(flow.task, delay=1)).send("c", approval)
    assert flow.done == [(approval, [1, 2], approval)] * 2
    assert {each.at.tzinfo.key for run in flow.done for each in run[::2]} == {"Europe/Paris"}


@pytest.mark.parametrize("is_mended", [True, False])
async def test_a_value_that_no_longer_fits_is_left_to_other_workers(is_mended, caplog):
    async def number() -> int:
        return 1

    async def body(run):
        with suppress(Exception):
            value = await run.step("a", function)
            await run.sleep("nap", 10)
            return value

    flow, function = Flow(body, unknown_after=100), partial(approve, True)
    async with flow.app.connect() as cluster:
        job = await cluster.submit(flow.task)
        await flow.parked(job)
        function = number
        await asyncio.sleep(60)
        assert (await job.status()).error.type == "MalformedMessage"
        if not is_mended:
            with pytest.raises(RemoteError, match="step 'a' does not fit its hint"):
                await job
            assert flow.starts[-1] == 110 and await job.retry()
        function = partial(approve, False)
        assert (await job)["ok"] is True
    assert len(logged(caplog, "leaving a job to other workers")) == 1


async def connection() -> asyncio.Lock: ...


async def mistaken() -> int:
    return "one"


async def twice(run):
    await run.step("a", echo)
    await run.sleep("a", 1)


async def in_a_group(run):
    async with asyncio.TaskGroup() as group:
        group.create_task(run.step("a", mistaken))


@pytest.mark.parametrize(
    ("body", "runs", "error"),
    [
        (twice, 2, "RuntimeError: the name 'a' is used twice"),
        (lambda run: run.step("a", run.sleep, "b", 1), 2, "cannot be inside a step"),
        (lambda run: run.step("a", run.step, "b", echo), 2, "cannot be inside a step"),
        (lambda run: run.step("a", print), 2, "TypeError: .*in_thread"),
        (lambda run: run.step("a", connection), 2, "TypeError: step 'a' cannot give Lock"),
        (lambda run: run.step(1, echo), 2, "TypeError: a step's name"),
        (lambda run: run.sleep("a" * 201, 1), 2, "ValueError: .* 1 to 200"),
        (lambda run: run.sleep("a", -1), 2, "ValueError: duration"),
        (lambda run: run.receive("a", bytes | str), 2, "TypeError: message 'a' has a type hint"),
        (lambda run: run.step("a", echo()), 2, "TypeError: .* not a call of it"),
        (lambda run: run.receive("a", 30), 2, "TypeError: .* write timeout=30"),
        (lambda run: run.step("a", echo, [SecretStr("x")]), 1, "BadResult: step 'a' .* secret"),
        (in_a_group, 1, "BadResult: cannot store what step 'a' returned"),
        (lambda run: run.step("a", echo, "x" * 2**20), 1, "ResultTooLarge: step 'a'"),
        (
            lambda run: asyncio.gather(*(run.receive(f"{n}") for n in range(10_001))),
            1,
            "TooManySteps",
        ),
    ],
)
async def test_mistakes_are_named(body, runs, error):
    flow = Flow(body, retry=Retry(attempts=2, backoff=0))
    with pytest.raises(RemoteError, match=error):
        await flow.result()
    assert len(flow.runs) == runs


async def test_bad_messages_are_refused():
    flow = Flow(lambda run: run.receive("a"))
    async with flow.app.connect() as cluster:
        job = await cluster.submit(flow.task)
        with pytest.raises(JobNotFound, match="no job 'other'"):
            await cluster.job("other").send("a")
        with pytest.raises(TypeError, match="cannot encode message 'a'"):
            await job.send("a", object())
        with pytest.raises(ValueError, match="the limit is 1,044,480"):
            await job.send("a", "x" * 2**20)
        with pytest.raises(ValueError, match="1 to 200"):
            await job.send("")
        with pytest.raises(TypeError, match="would arrive as asterisks"):
            await job.send("a", {"token": SecretStr("x")})
        assert await job.send("a", "*" * 10) and await job == "*" * 10


async def test_a_test_need_not_wait_for_a_sleep():
    async def body(run):
        await run.sleep("first", timedelta(days=30))
        await run.sleep("second", DAY)
        return await run.receive("approval", timeout=DAY)

    flow = Flow(body)
    with flow.app.testing():
        async with flow.app.connect() as cluster:
            unanswered, job = [await cluster.submit(flow.task) for _ in range(2)]
            await flow.parked(unanswered, runs=6)
            assert await job.send("approval", "yes") and await job == "yes"
    assert (flow.starts, round(now() - flow.runs[0])) == ([0] * 7, 0)


async def test_leaving_memory_delivers_what_was_sent_and_waits_for_nothing_else(caplog):
    flow = Flow(lambda run, label: after_message(run, label))

    async def after_message(run, label):
        await run.receive("go")
        flow.done.append(label)

    async with flow.app.connect() as cluster:
        job, _ = [await cluster.submit(flow.task, label) for label in ("sent", "unsent")]
        await asyncio.sleep(1)
        await job.send("go")
    assert flow.done == ["sent"] and logged(caplog, "jobs in memory were dropped")


async def test_a_run_leaves_nothing_behind():
    class Held:
        pass

    async def body(run):
        held.append(weakref.ref(local := Held()))
        await asyncio.gather(run.step("a", echo), run.receive("b", timeout=5), run.sleep("c", 1))
        del local

    flow, held = Flow(body), []
    async with flow.app.connect() as cluster:
        await asyncio.sleep(1)
        before = asyncio.all_tasks()
        with pytest.raises(RemoteError, match="TimeoutError"):
            await cluster.run(flow.task)
        await asyncio.sleep(0.5)
        assert {task.get_name() for task in asyncio.all_tasks() - before} <= {"asyncpool"}
        gc.collect()
        assert [each() for each in held[:2]] == [None, None]


# On each store


@in_real_time
async def test_a_whole_workflow(sql_url):
    name, large = "'; -- %s :app \0 😀", "x" * 100_000

    async def body(run):
        values = await asyncio.gather(*(run.step(f"{n}", flow.do, n) for n in range(520)))
        values = [sum(values), await run.step(name, flow.do, large), await run.receive("early")]
        values.append(await run.receive(f"{name}!"))
        await run.sleep("nap", DAY)
        with suppress(TimeoutError):
            await run.receive("never", timeout=0.02)
        return values

    flow = Flow(body)
    async with flow.app.connect(sql_url, workers=2) as cluster:
        await cluster.pause("default")
        job = await cluster.submit(flow.task)
        assert [await job.send("early", value) for value in (large, "second")] == [True, False]
        await cluster.resume("default")
        await flow.parked(job)
        assert not await job.run_now()
        taken = await asyncio.gather(*(job.send(f"{name}!", n) for n in range(5)))
        assert (await flow.parked(job, runs=2)).ready_at is not None
        assert await job.run_now()
        assert await job == [sum(range(520)), large, large, taken.index(True)]
    assert (len(flow.done), sum(taken)) == (521, 1)


@in_real_time
async def test_no_message_is_lost_as_its_job_is_handed_back(shared_sql_url):
    async def body(run):
        return [await run.receive(f"{n}") for n in range(4)]

    async def talk(number):
        job = await sender.submit(flow.task)
        for n in range(4):
            await asyncio.sleep(number / 1000)
            assert await job.send(f"{n}", n)
        return await job

    flow = Flow(body)
    async with flow.app.connect(shared_sql_url, workers=5) as sender:
        async with flow.app.connect(shared_sql_url, workers=5):
            assert await asyncio.gather(*map(talk, range(30))) == [[0, 1, 2, 3]] * 30


@in_real_time
async def test_retry_keeps_steps_and_progress_unless_fresh(sql_url):
    async def body(run):
        await run.step("a", flow.do, run.progress)
        with suppress(TimeoutError):
            flow.done.append(await run.receive("b", timeout=0))
        await run.report((run.progress or 0) + 1)
        await run.receive("c", timeout=0)

    flow = Flow(body)
    async with flow.app.connect(sql_url, workers=1) as cluster:
        await cluster.pause("default")
        job = await cluster.submit(flow.task)
        await job.send("b", "sent")
        await cluster.resume("default")
        for fresh, progress in (False, 1), (True, 2), (None, 1):
            with pytest.raises(RemoteError, match="TimeoutError"):
                await job
            assert (await job.status()).progress == progress
            assert fresh is None or await job.retry(fresh=fresh)
    assert flow.done == [None, "sent", "sent", None]


@in_real_time
async def test_steps_go_when_their_job_does(shared_sql_url):
    async def body(run, label):
        return await run.step("a", echo, label)

    async def is_empty():
        return not await sql(shared_sql_url, "SELECT 1 FROM asyncpool_steps")

    expire = "UPDATE asyncpool_history SET keep_until = 0"
    flow = Flow(body)
    async with flow.app.connect(shared_sql_url, workers=1) as cluster:
        assert await cluster.run(flow.task, "old", id="same") == "old"
        await sql(shared_sql_url, expire)
        assert await cluster.run(flow.task, "new", id="same") == "new"
        await cluster.run(flow.task, "other")
        many = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 6000)"
        insert = "INSERT INTO asyncpool_steps (job, app, kind, name, stored_at)"
        rows = "SELECT id, app, '', i, 0 FROM n, asyncpool_history"
        await sql(shared_sql_url, f"{many} {insert} {rows}")
        await sql(shared_sql_url, expire)
        await eventually(is_empty)


@in_real_time
async def test_a_worker_that_lost_its_claim_stores_nothing(shared_sql_url):
    async def lose_claim():
        if len(flow.runs) == 1:
            unclaim = "SET state = 'ready', worker = NULL, claim = 0, crashes = 4"
            await sql(shared_sql_url, f"UPDATE asyncpool_jobs {unclaim}")
        return len(flow.runs)

    async def body(run):
        flow.done.append(await run.step("a", lose_claim))
        return await sql(shared_sql_url, "SELECT crashes FROM asyncpool_jobs")

    flow = Flow(body)
    async with flow.app.connect(shared_sql_url, workers=1) as cluster:
        assert (await cluster.run(flow.task), flow.done) == ([[0]], [2])


@in_real_time
async def test_a_step_outlasts_an_outage_and_a_stop(shared_postgres, postgres_url):
    async def charge():
        proxy.stall()
        asyncio.get_running_loop().call_later(0.3, proxy.flow)
        return await flow.do("charged")

    async def body(run):
        async with anyio.create_task_group() as group:  # which cancels at every await
            group.start_soon(run.step, "charge", charge)

    flow = Flow(body)
    async with Proxy(shared_postgres.port) as proxy:
        url = postgres_url.replace(f":{shared_postgres.port}", f":{proxy.port}")
        async with flow.app.connect(url, workers=1, grace=0) as cluster:
            job = await cluster.submit(flow.task)
            await until(lambda: flow.done)
    async with flow.app.connect(postgres_url, workers=1) as cluster:
        await cluster.job(job.id)
    assert (flow.done, len(flow.runs)) == (["charged"], 2)


@in_real_time
@pytest.mark.parametrize("commits", [True, False])
async def test_an_open_transaction_holds_up_only_the_timeout_of_its_message(postgres_url, commits):
    async def body(run, timeout):
        await run.step("a", nap, 0.1)
        with suppress(TimeoutError):
            return await run.receive("approval", timeout=timeout)

    flow = Flow(body)
    async with flow.app.connect(postgres_url, workers=1) as cluster:
        await cluster.pause("default")
        job = await cluster.submit(flow.task, 0.05)
        async with transaction("psycopg", postgres_url) as connection:
            assert await job.send("approval", "yes", connection=connection)
            await cluster.resume("default")
            await until(lambda: flow.runs)
            assert await cluster.run(flow.task, 0.2) is None
            if not commits:
                await connection.rollback()
        assert await job == ("yes" if commits else None)


@in_real_time
async def test_threads_and_processes():
    async def body(run):
        values = await run.step("a", in_thread(pids)), await run.step("b", in_process(pids))
        flow.done.append(values)
        await run.sleep("nap", 0.05)

    flow = Flow(body)
    await flow.result()
    (here, child), *later = flow.done
    assert (here, child[1], later[-1:] or [(here, child)]) == (pids(), here[0], [(here, child)])


@in_real_time
@pytest.mark.parametrize("cause", ["stop", "sibling"])
async def test_a_thread_that_returns_after_it_was_cancelled_is_not_repeated(sqlite_url, cause):
    @in_thread
    def charge(label):
        flow.done.append(label)
        time.sleep(0.2)
        return label

    async def decline():
        await until(lambda: len(flow.done) == 2)
        if (cause, len(flow.runs)) == ("sibling", 1):
            raise ValueError

    async def body(run):
        async with asyncio.TaskGroup() as group:
            charges = [group.create_task(run.step(label, charge, label)) for label in "ab"]
            group.create_task(decline())
        return [each.result() for each in charges]

    flow = Flow(body, retry=Retry(attempts=2, backoff=0))
    async with flow.app.connect(sqlite_url, workers=1, grace=0) as cluster:
        job = await cluster.submit(flow.task)
        await (until(lambda: len(flow.done) == 2) if cause == "stop" else job)
    async with flow.app.connect(sqlite_url, workers=1) as cluster:
        assert await cluster.job(job.id) == sorted(flow.done) == ["a", "b"]


@in_real_time
async def test_the_sync_client_and_the_command(sqlite_url):
    with mail.app.connect_sync(sqlite_url) as jobs:
        job = jobs.submit(mail.await_two, id="order")
        assert [job.send("first", mail.Receipt("a", n)) for n in (1, 2)] == [True, False]
        sending = partial(command, "send", sqlite_url, "order")
        bad, sent, late = await asyncio.gather(
            sending("second", "text"), sending("second", '{"a": 1}'), sending("first")
        )
    assert (bad.returncode, "must be JSON" in bad.stderr) == (2, True)
    assert (sent.returncode, sent.stdout) == (0, "sent 'second' to 'order'\n")
    assert (late.returncode, "did not take the message" in late.stderr) == (1, True)
    async with mail.app.connect(sqlite_url, workers=1) as cluster:
        assert await cluster.job("order") == [1, {"a": 1}]


@in_real_time
async def test_nats_refuses_by_name_but_has_progress(nats_url):
    async def body(run, call):
        await run.report(call)
        await getattr(run, run.progress)("a", *{"step": [echo], "sleep": [1]}.get(call, []))

    flow = Flow(body)
    async with flow.app.connect(nats_url, workers=1) as cluster:
        for call in "step", "sleep", "receive":
            with pytest.raises(RemoteError, match=f"TypeError: run.{call} cannot hold on NATS"):
                await cluster.run(flow.task, call)
        with pytest.raises(TypeError, match=r"job\.send cannot hold on NATS"):
            await cluster.job("a").send("a")

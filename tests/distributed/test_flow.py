"""Snoozes, corrected costs, pauses, one key's own limits, `key_order`, and steering one job."""

import asyncio
import random
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from asyncpool import JobState, Lane, Rate, Retry, Snooze, current_job, in_thread
from asyncpool.distributed import App, JobNotFound, RemoteError
from tests.distributed import mail
from tests.distributed.conftest import command, eventually, sql, until
from tests.distributed.test_control import Shop, in_state
from tests.helpers import logged, now

in_real_time = pytest.mark.one_real_loop
ORDERED = {"default": Lane(key_order=True)}


class Api(Shop):
    def __init__(self, lane=None):
        super().__init__(lanes={"default": lane or Lane()})
        self.costs = []

        @self.app.task
        async def call(label, cost=None, seconds=0, fails=False):
            self.started.append(label)
            self.times.append(now())
            self.costs.append(current_job().cost)
            await asyncio.sleep(seconds)
            if cost is not None:
                current_job().cost = cost
            if fails:
                raise ValueError

        self.call = call

    @property
    def starts(self):
        return [round(at - self.times[0]) for at in self.times]


# On a virtual clock


@pytest.mark.parametrize("setting", ["rate", "key_rate", "own"])
@pytest.mark.parametrize(("real", "gap"), [(None, 10), (2, 2), (30, 30)])
async def test_a_corrected_cost_is_refunded_or_charged(setting, real, gap):
    rate = Rate(1, weighted=True)
    api = Api(None if setting == "own" else Lane(**{setting: rate}))
    async with api.app.connect() as cluster:
        if setting == "own":
            await cluster.resize("default", key="k", rate=rate)
        for label in range(3):
            await cluster.submit(api.call, label, real, cost=10, key="k")
    assert (api.starts, api.costs) == ([0, gap, 2 * gap], [10] * 3)


async def test_a_charge_outlasts_a_pause_and_a_huge_one_is_refused():
    api = Api(Lane(rate=Rate(1, weighted=True)))
    async with api.app.connect() as cluster:
        first = await cluster.submit(api.call, "first", 20, 1)
        await asyncio.sleep(0.5)
        await cluster.pause("default", 3)
        await first
        with pytest.raises(RemoteError, match="would close"):
            await cluster.run(api.call, "second", 1e12)
    assert 20 <= api.starts[1] < 24


async def test_pauses_end_by_themselves_and_the_later_end_wins():
    api = Api()
    async with api.app.connect() as cluster:
        await cluster.run(api.call, "first")
        for seconds in 10, timedelta(seconds=20), 5:
            await cluster.pause("default", seconds)
        for key, seconds in ("a", 1_000), ("a", 30), ("b", 10):
            await cluster.pause("default", seconds, key=key)
        assert (await cluster.stats()).lanes["default"].paused
        for key in "abc":
            await cluster.submit(api.call, key, key=key)
        await asyncio.sleep(21)
        assert not (await cluster.stats()).lanes["default"].paused
    assert (api.started, api.starts) == (["first", "b", "c", "a"], [0, 20, 20, 1_000])


async def test_leaving_memory_waits_for_nothing_that_is_held_up():
    api = Api(Lane(key_order=True))
    with api.app.testing():
        async with api.app.connect() as cluster:
            await cluster.pause("default", key="paused")
            await cluster.submit(api.call, "paused", key="paused")
            await cluster.submit(api.call, "delayed", key="k", delay=3_600)
            await cluster.submit(api.call, "behind", key="k")
            await cluster.submit(api.call, "free", key="other")
    assert api.started == ["free"]


async def test_cancelling_a_keys_first_job_starts_the_next_and_a_task_never_waits_for_its_own_key():
    api = Api(Lane(key_order=True, queue_size=2))

    @api.app.task
    async def parent() -> None:
        for number in range(9):
            await cluster.submit(api.call, number, key="k")

    async with api.app.connect() as cluster:
        await cluster.run(api.call, "begin")
        first = await cluster.submit(api.call, "cancelled", key="k", delay=100)
        await cluster.submit(parent, key="k")
        await asyncio.sleep(1)
        await first.cancel()
    assert (api.started, api.starts) == (["begin", *range(9)], [0, *[1] * 9])


async def test_a_keys_own_rate_replaces_the_lanes_until_it_is_restored():
    api = Api(Lane(key_rate=Rate(1, per=10)))
    async with api.app.connect() as cluster:
        for rate in Rate(1, per=2), [], None:
            await cluster.resize("default", key="k", rate=rate)
            await asyncio.gather(*(cluster.run(api.call, n, key="k") for n in range(2)))
    assert api.starts == [0, 2, 2, 2, 2, 12]


async def test_a_job_that_keeps_snoozing_is_logged_and_hooks_hear_of_each(caplog):
    app, reports = App("x"), []
    app.add_observer(
        lambda each: reports.append((each.outcome, each.retry_in, each.attempt.number))
    )

    @app.task
    async def poll() -> int:
        if len(reports) < 100:
            raise Snooze(60)
        return app.current_job().attempt

    async with app.connect() as cluster:
        assert await cluster.run(poll, expires=1) == 1
    assert reports == [("snoozed", 60, 1)] * 100 + [("succeeded", None, 1)]
    assert [each.getMessage().partition(" job=")[0] for each in logged(caplog)] == [
        "job keeps snoozing"
    ]


@pytest.mark.parametrize(
    ("steer", "complaint"),
    [
        (lambda cluster: cluster.pause("default", -1), "seconds"),
        (lambda cluster: cluster.pause("typo", 1), "no lane 'typo'"),
        (lambda cluster: cluster.pause("default", key=len), "key"),
        (lambda cluster: cluster.resize("default", key=None, limit=1), "None is no key"),
        (lambda cluster: cluster.resize("default", key=1), "limit or its rate"),
        (lambda cluster: cluster.resize("default", key=1, limit=0), "at least 1"),
        (lambda cluster: cluster.resize("default", key=1, limit=2**63), "at most"),
        (lambda cluster: cluster.resize("default", key=1, limit=2), "key_order runs one"),
        (lambda cluster: cluster.resize("default", key=1, rate=5), "Rate"),
    ],
)
async def test_bad_steering_is_refused(steer, complaint):
    async with App("x", lanes=ORDERED).connect() as cluster:
        with pytest.raises((TypeError, ValueError), match=complaint):
            await steer(cluster)


# On real stores


@in_real_time
async def test_a_retry_is_charged_the_corrected_cost_and_others_get_the_refund(shared_sql_url):
    rate = Rate(1, weighted=True)
    api = Api(Lane(rate=rate, key_rate=rate))
    async with api.app.connect(shared_sql_url, workers=5) as cluster, asyncio.timeout(60):
        options = cluster.options(cost=1_000, key="k", retry=Retry(2, backoff=0))
        with pytest.raises(RemoteError):
            await options.run(api.call, "first", 0.01, fails=True)
        await options.run(api.call, "second", 0.01)
    assert api.costs == [1_000, 0.01, 1_000]


@in_real_time
async def test_a_paused_key_holds_up_no_other_and_outlasts_a_restart(shared_sql_url):
    shop = Shop()
    async with shop.app.connect(shared_sql_url) as cluster:
        await cluster.pause("default", key=("it's", 1))
        await cluster.pause("default", 3_600)
        await cluster.resume("default")
    async with shop.app.connect(shared_sql_url, workers=5) as cluster:
        held = await cluster.submit(shop.mark, "held", key=("it's", 1))
        await cluster.run(shop.mark, "other", key="other")
        await cluster.resume("default")
        await cluster.run(shop.mark, "no key")
        await cluster.resume("default", key=("it's", 1))
        await held
    assert shop.started == ["other", "no key", "held"]
    assert await sql(shared_sql_url, "SELECT * FROM asyncpool_key_settings") == []


@in_real_time
@pytest.mark.parametrize("key_limit", [None, 1])
async def test_a_keys_own_limit_holds_across_workers(shared_sql_url, key_limit):
    async def running(count):
        await until(lambda: len(shop.started) >= count)
        await cluster.run(shop.mark, "other", key="other")
        shop.started.remove("other")
        assert len(shop.started) == count

    shop = Shop(lanes={"default": Lane(key_limit=key_limit)})
    async with AsyncExitStack() as stack:
        for _ in range(2):
            cluster = await stack.enter_async_context(shop.app.connect(shared_sql_url, workers=9))
        stack.callback(shop.go.set)
        await cluster.resize("default", key="k", limit=2)
        for label in range(8):
            await cluster.submit(shop.hold, label, key="k")
        await running(2)
        await cluster.resize("default", key="k", limit=5)
        await running(5)
        await cluster.resize("default", key="k", limit=None)
        await running(5 if key_limit else 8)


@in_real_time
async def test_a_limit_that_comes_while_a_task_runs_is_lent_to_its_child(shared_sql_url):
    shop = Shop()

    @shop.app.task
    async def parent():
        await cluster.resize("default", key="k", limit=1)
        return await cluster.run(shop.mark, "child", key="k")

    async with shop.app.connect(shared_sql_url, workers=5) as cluster, asyncio.timeout(60):
        assert await cluster.run(parent, key="k") == "child"


@in_real_time
async def test_each_key_keeps_its_order_across_workers_through_every_wait(shared_sql_url):
    app, rng, events = App("x", lanes=ORDERED), random.Random(1), defaultdict(list)

    @app.task(retry=Retry(attempts=99, backoff=0.01, max_backoff=0.01))
    async def apply(key: int, number: int) -> None:
        events[key].append(("start", number))
        await asyncio.sleep(rng.random() / 500)
        events[key].append(("end", number))
        if (luck := rng.random()) < 0.2:
            raise OSError if luck < 0.1 else Snooze(0.01)

    async with AsyncExitStack() as stack:
        for _ in range(3):
            cluster = await stack.enter_async_context(app.connect(shared_sql_url, workers=4))
        jobs = []
        for round in range(5):  # those of one round go to the store in one batch
            jobs += await asyncio.gather(
                *(
                    cluster.submit(apply, key, number, key=key, priority=rng.randrange(3))
                    for number in range(3 * round, 3 * round + 3)
                    for key in range(10)
                )
            )
        await asyncio.gather(*jobs)
    for each in events.values():
        numbers = [number for _, number in each]
        assert (numbers, {*numbers}) == (sorted(numbers), {*range(15)})
        assert [event for event, _ in each] == ["start", "end"] * (len(each) // 2)


@in_real_time
async def test_what_ends_holds_up_nothing_and_a_retried_job_joins_at_the_back(shared_sql_url):
    shop = Shop(lanes=ORDERED)
    async with shop.app.connect(shared_sql_url, workers=5) as cluster:
        ordered = cluster.options(key="k")
        failed = await ordered.submit(shop.fail, "failed")
        delayed = await cluster.submit(shop.mark, "delayed", key="k", delay=3_600)
        await ordered.submit(shop.mark, "second")
        await in_state(failed, JobState.FAILED, 1)
        assert await failed.retry()
        last = await ordered.submit(shop.mark, "last")
        await cluster.run(shop.mark, "other", key="other")
        await delayed.cancel()
        await last
    assert shop.started == ["failed", "other", "second", "failed", "last"]


@in_real_time
async def test_an_ordered_job_is_not_retried_ahead_of_one_that_it_needs(shared_sql_url):
    shop = Shop(lanes=ORDERED)
    async with shop.app.connect(shared_sql_url, workers=1) as cluster:
        cause = await cluster.submit(shop.fail, "cause", key="k")
        effect = await cluster.submit(shop.mark, "effect", key="k", after=[cause])
        await asyncio.gather(effect, return_exceptions=True)
        await cluster.pause("default")
        assert [await job.retry() for job in (effect, cause, effect)] == [False, True, True]


@in_real_time
async def test_a_job_joins_its_key_as_it_commits_and_keeps_a_turn_that_it_has_had(postgres_url):
    shop, server = Shop(lanes=ORDERED), postgres_url.partition("?")[0]
    async with (
        shop.app.connect(postgres_url) as cluster,
        await psycopg.AsyncConnection.connect(server) as connection,
    ):
        for label in "late 1", "late 2":
            last = await cluster.submit(shop.mark, label, key="k", connection=connection)
        await cluster.submit(shop.hold, "early", key="k")
        await connection.commit()
        async with shop.app.connect(postgres_url, workers=5, grace=0):
            await until(lambda: shop.started)
        shop.go.set()
        async with shop.app.connect(postgres_url, workers=5):
            await last
    assert shop.started == ["early", "early", "late 1", "late 2"]


@in_real_time
async def test_jobs_from_before_key_order_still_run_one_at_a_time(shared_sql_url):
    before, shop = Shop(), Shop(lanes=ORDERED)
    async with before.app.connect(shared_sql_url) as cluster:
        jobs = [await cluster.submit(before.mark, n, key="k") for n in range(3)]
        async with shop.app.connect(shared_sql_url) as ordered:
            jobs += [await ordered.submit(shop.mark, n, key="k") for n in range(3, 6)]
            async with shop.app.connect(shared_sql_url, workers=5):
                await asyncio.gather(*jobs)
    assert shop.started == list(range(6))


@in_real_time
@pytest.mark.parametrize("is_blocking", [False, True])
async def test_awaiting_a_later_job_of_the_same_key_raises(sqlite_url, is_blocking):
    shop = Shop(lanes=ORDERED)

    async def parent(key):
        return await cluster.run(shop.mark, "child", key=key)

    def blocking(key):
        return sync.run(shop.mark, "child", key=key)

    task = shop.app.task(in_thread(blocking) if is_blocking else parent)
    with shop.app.connect_sync(sqlite_url) as sync:
        async with shop.app.connect(sqlite_url, workers=5) as cluster, asyncio.timeout(60):
            assert await cluster.run(task, "other", key="k") == "child"
            with pytest.raises(RemoteError, match=r"RuntimeError: .* comes later under key_order"):
                await cluster.run(task, "k", key="k")


@in_real_time
async def test_a_retried_job_keeps_its_progress_unless_it_is_fresh(url):
    app, found = App("x"), []

    @app.task
    async def export() -> None:
        run = app.current_job()
        found.append((saved := (await run.cluster.job(run.id).status()).progress, run.attempt))
        await run.report((saved or 0) + 900)
        raise OSError

    async with app.connect(url, workers=1) as cluster:
        job = await cluster.submit(export)
        for fresh in False, False, True:
            await asyncio.gather(job, return_exceptions=True)
            assert await eventually(lambda fresh=fresh: job.retry(fresh=fresh))
        await asyncio.gather(job, return_exceptions=True)
    assert found == [(None, 1), (900, 1), (1_800, 1), (None, 1)]


@in_real_time
async def test_run_now_ends_a_delay_a_backoff_and_a_snooze(sql_url):
    app, errors = App("x"), [Snooze(3_600), OSError()]

    @app.task(retry=Retry(2, backoff=3_600))
    async def slow() -> str:
        if errors:
            raise errors.pop()
        return "done"

    async with app.connect(sql_url, workers=1) as cluster:
        await cluster.pause("default")
        job = await cluster.submit(slow, delay=3_600, key="k")
        assert (await job.run_now(), await job.run_now()) == (True, False)
        assert (await job.status()).ready_at < datetime.now(UTC) + timedelta(minutes=1)
        await cluster.resume("default")
        for _ in range(2):
            await eventually(job.run_now)
        assert (await job, await job.run_now()) == ("done", False)
        with pytest.raises(JobNotFound):
            await cluster.job("typo").run_now()


@in_real_time
async def test_nats_refuses_by_name(nats_url):
    api = Api(Lane(rate=Rate(100, weighted=True)))

    @api.app.task
    async def pauses() -> None:
        raise Snooze(1, pause=True)

    async with api.app.connect(nats_url, workers=1) as cluster:
        for name, call in {
            "a timed pause": lambda: cluster.pause("default", 1),
            "key": lambda: cluster.resume("default", key=1),
            "resize": lambda: cluster.resize("default", key=1, limit=1),
            "unique": lambda: cluster.submit(pauses, unique=1),
            "schedule": lambda: cluster.schedule("x", pauses, every=1),
            "unschedule": lambda: cluster.unschedule("x"),
            "submit_many": lambda: cluster.submit_many(api.call, []),
            "a batch": cluster.batch("x").status,
            "run_now": cluster.job("x").run_now,
            r"Snooze\(pause=True\)": lambda: cluster.run(pauses),
            "a corrected cost": lambda: cluster.run(api.call, "x", 5, cost=2),
        }.items():
            with pytest.raises((TypeError, RemoteError), match=f"{name} cannot hold on NATS"):
                await call()
    assert api.costs == [2]


@in_real_time
async def test_the_command_and_the_synchronous_client_steer_too(sqlite_url):
    async def settings():
        columns = f"key, paused_until > {time.time() + 3_000}, key_limit, rates"
        return await sql(sqlite_url, f"SELECT {columns} FROM asyncpool_key_settings ORDER BY key")

    with mail.app.connect_sync(sqlite_url) as sync:
        job = sync.submit(mail.send, "a", delay=3_600)
        done = await asyncio.gather(
            command("pause", sqlite_url, "default", "--seconds=3600", "--key=42"),
            command("resize", sqlite_url, "default", "--key=acme", "--limit=2", "--rate=5/60"),
            command("run-now", sqlite_url, job.id, "typo"),
        )
        assert [(each.stdout, each.stderr) for each in done] == [
            ("paused key 42 of lane 'default' for 3600 s\n", ""),
            ("resized key 'acme' of lane 'default'\n", ""),
            (
                f"ended the wait of {job.id}\n",
                "asyncpool: not waiting for a time, or not found: typo\n",
            ),
        ]
        assert await settings() == [
            ('"acme"', None, 2, "[[5.0,60.0,1,false]]"),
            ("42", 1, None, None),
        ]
        assert not job.run_now()
        sync.resume("default", key=42)
        sync.pause("default", 3_600, key=(1, 2))
        sync.resize("default", key="acme", rate=None)
        assert await settings() == [('"acme"', None, 2, None), ("[1,2]", 1, None, None)]
        await asyncio.gather(
            command("resume", sqlite_url, "default", "--key=[1, 2]"),
            command("resize", sqlite_url, "default", "--key=acme", "--limit=lane"),
        )
        assert await settings() == []

"""A job means the same in a pool, in another process and in each store, or is refused by name."""

import asyncio
import time
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import pytest

from asyncpool import Lane, Pool, Processes, Retry, Snooze, in_process
from asyncpool.distributed import App, RemoteError
from tests.distributed.conftest import POOLED

pytestmark = pytest.mark.one_real_loop

WAIT = 0.2
AGAIN = Retry(attempts=2, backoff=WAIT, jitter=False)


async def act(path: str, label: str, script: str) -> None:
    """Each run does the next word of its script."""
    with open(path, "a+") as file:
        file.seek(0)
        runs = file.read().split().count(label)
        print(label, time.monotonic(), file=file)
    match script.split()[runs]:
        case "fail":
            raise ValueError
        case "snooze" | "pause" as word:
            raise Snooze(WAIT, pause=word == "pause")
        case "sleep":
            raise Snooze(3_600)
        case "hang":
            await asyncio.Event().wait()


class Scenario(NamedTuple):
    """One worker gets all its jobs at once. In `starts`, a dash is a wait of at least `WAIT`."""

    jobs: dict[str, tuple[str, dict]]  # by label: its script and its options
    starts: str
    failures: tuple[tuple[str, str], ...] = ()
    lane: Lane = Lane()
    refused_on_nats: str = ""


def job(script="ok", **options):
    return script, options


SCENARIOS = {
    "priority": Scenario(
        {"a": job(), "b": job(priority=2), "c": job(priority=1)}, "bca", refused_on_nats="priority"
    ),
    "attempts run out": Scenario(
        {"a": job("fail fail", retry=AGAIN)}, "a-a", [("a", "ValueError")]
    ),
    "timeout": Scenario({"a": job("hang", timeout=1)}, "a", [("a", "JobTimeout")]),
    "a snooze uses no attempt": Scenario(
        {"a": job("snooze fail snooze ok", retry=AGAIN)}, "a-a-a-a"
    ),
    "a deadline ends a snooze": Scenario(
        {"a": job("sleep", deadline=3)}, "a", [("a", "JobTimeout")]
    ),
    "a snooze pauses its lane": Scenario(
        {"a": job("pause ok", priority=1), "b": job()}, "a-ab", refused_on_nats="priority"
    ),
    "a snooze pauses its key": Scenario(
        {"a": job("pause ok", key=1, priority=1), "b": job(key=1)},
        "a-ab",
        refused_on_nats="priority",
    ),
    "a key keeps its order": Scenario(
        {
            "a": job("fail ok", key=1, retry=AGAIN),
            "b": job("snooze fail", key=1, priority=9),
            "c": job(key=1, delay=0.01),
            "d": job(key=1, priority=5),
        },
        "a-ab-bcd",
        [("b", "ValueError")],
        Lane(key_order=True),
        "key_order",
    ),
}


@asynccontextmanager
async def local(lane, is_in_process):
    async with Processes(1) if is_in_process else nullcontext() as cores:
        fn = in_process(act, cores) if cores else act
        async with Pool(1, lanes={"default": lane}) as pool:
            pool.pause()
            yield partial(pool.submit, fn), lambda: asyncio.sleep(0, pool.resume())


@asynccontextmanager
async def durable(lane, url):
    app = App("parity", lanes={"default": lane})
    app.task(act)
    async with app.connect(url, workers=1) as cluster:
        await cluster.pause("default")
        yield partial(cluster.submit, act), partial(cluster.resume, "default")


async def play(scenario, place, path):
    async with place as (submit, begin):
        jobs = [await submit(path, x, script, **own) for x, (script, own) in scenario.jobs.items()]
        await begin()
        endings = await asyncio.gather(*jobs, return_exceptions=True)
    failures = [
        (label, error.type if isinstance(error, RemoteError) else type(error).__name__)
        for label, error in zip(scenario.jobs, endings, strict=True)
        if error is not None
    ]
    with open(path) as file:
        labels, times = zip(*map(str.split, file), strict=True)
    assert ("".join(labels), failures) == (scenario.starts.replace("-", ""), [*scenario.failures])
    index = 0
    for part in scenario.starts.split("-")[:-1]:
        index += len(part)
        assert float(times[index]) - float(times[index - 1]) > WAIT - 0.02


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("where", ["pool", "processes", "sqlite", "postgres", *POOLED, "nats"])
async def test_the_same_starts_and_endings(request, where, name, path):
    scenario, expected = SCENARIOS[name], nullcontext()
    if where in ("pool", "processes"):
        place = local(scenario.lane, where == "processes")
    else:
        place = durable(scenario.lane, request.getfixturevalue(f"{where}_url"))
    if where == "nats" and (refused := scenario.refused_on_nats):
        expected = pytest.raises((TypeError, ValueError), match=f"{refused} cannot hold on NATS")
    with expected:
        await play(scenario, place, path)

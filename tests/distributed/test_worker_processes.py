"""Signals, supervisors, threads and processes, which no store has a part in."""

import asyncio
import os
import signal
import sys

import psutil
import pytest

from asyncpool.distributed import RemoteError
from tests.distributed import mail
from tests.distributed.conftest import until
from tests.distributed.mail import app, misbehave, notes

pytestmark = pytest.mark.one_real_loop


@pytest.fixture
async def cluster(sqlite_url):
    async with app.connect(sqlite_url) as cluster:
        yield cluster


async def test_a_thread_that_returns_as_its_worker_stops_is_not_run_again(
    sqlite_url, cluster, start_worker, path
):
    first = await start_worker(sqlite_url, "--grace=0")
    job = await cluster.submit(mail.block_for, path, 2)
    await until(lambda: notes(path))
    await start_worker(sqlite_url)
    first.terminate()
    await job
    assert [(label, pid) for label, pid, _ in notes(path)] == [
        ("began", first.pid),
        ("ended", first.pid),
    ]


async def test_a_job_whose_thread_never_returns_is_handed_back(
    sqlite_url, cluster, start_worker, path
):
    worker = await start_worker(sqlite_url, "--grace=0", "--lease=600")
    await cluster.submit(mail.block_for, path, 600)
    await until(lambda: notes(path))
    worker.terminate()
    await asyncio.to_thread(worker.wait, 60)
    assert (await cluster.stats()).lanes["default"].ready == 1


async def test_workers_stop_when_their_supervisor_is_killed(sqlite_url, start_worker):
    supervisor = await start_worker(sqlite_url, "--processes=2")
    await until(lambda: supervisor.log.read_text().count("worker ready") == 2)
    os.kill(supervisor.pid, signal.SIGKILL)
    assert await until(lambda: supervisor.log.read_text().count("worker stopping") == 2)


@pytest.mark.parametrize("processes", [1, 2])
async def test_sigterm_to_every_process_lets_a_process_task_finish(
    sqlite_url, cluster, start_worker, path, processes
):
    worker = await start_worker(sqlite_url, f"--processes={processes}")
    job = await cluster.submit(mail.compute_for, path, 1)
    await until(lambda: notes(path))
    for process in (main := psutil.Process(worker.pid)), *main.children(recursive=True):
        process.terminate()
    assert await asyncio.to_thread(worker.wait) == 0
    assert [await asyncio.wait_for(job, 10)] == [pid for _, pid, _ in notes(path)]


async def test_a_second_signal_to_the_supervisor_skips_the_grace(
    sqlite_url, cluster, start_worker, path
):
    supervisor = await start_worker(sqlite_url, "--processes=2", "--grace=600")
    await cluster.submit(mail.compute_for, path, 600)
    ((_, pid, _),) = await until(lambda: notes(path))
    supervisor.terminate()
    await until(lambda: "worker stopping" in supervisor.log.read_text())
    supervisor.terminate()
    assert await asyncio.to_thread(supervisor.wait) == 0
    assert not psutil.pid_exists(pid)


async def test_a_worker_that_is_still_importing_stops_with_its_supervisor(
    sqlite_url, tmp_path, path
):
    (tmp_path / "slow.py").write_text(
        "import multiprocessing, time\n"
        "from tests.distributed.mail import app, note\n"
        f"if multiprocessing.parent_process(): note({path!r}); time.sleep(600)"
    )
    arguments = "-m", "asyncpool", "worker", "slow:app", "--processes=2", "--url", sqlite_url
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    supervisor = await asyncio.create_subprocess_exec(sys.executable, *arguments, env=environment)
    await until(lambda: len(notes(path)) == 2)
    supervisor.terminate()
    assert await supervisor.wait() == 0


async def test_a_tasks_timeout_does_not_count_its_wait_for_a_process(
    sqlite_url, cluster, start_worker, path
):
    await start_worker(sqlite_url)
    cpus = len(os.sched_getaffinity(0))
    jobs = [await cluster.submit(mail.compute_for, path, 1.5) for _ in range(cpus)]
    await until(lambda: len(notes(path)) == cpus)
    patient = await cluster.submit(mail.compute_for, path, 0, timeout=1)
    slow = await cluster.submit(mail.compute_for, path, 600, timeout=1)
    assert await patient in await asyncio.gather(*jobs)
    with pytest.raises(RemoteError, match="JobTimeout"):
        await slow


async def test_a_task_that_exits_does_not_stop_its_worker(sqlite_url, cluster, start_worker):
    worker = await start_worker(sqlite_url)
    with pytest.raises(RemoteError, match="SystemExit"):
        await cluster.run(misbehave, "exit")
    assert worker.poll() is None

"""At least once, under real kills."""

import asyncio
import os
import shutil
import signal
import sys
from collections import Counter

import nats
import psutil
import pytest

from asyncpool.distributed import RemoteError
from tests.distributed import mail
from tests.distributed.conftest import command, status, until
from tests.distributed.mail import app, misbehave, notes, send, wait_for_file, work

pytestmark = pytest.mark.one_real_loop


async def test_jobs_survive_a_killed_worker(server, cluster, start_worker, path, release):
    first = await start_worker(server.url, "--lease=1")
    jobs = [await cluster.submit(wait_for_file, path, str(release)) for _ in range(20)]
    await until(lambda: len(notes(path)) == 20)
    first.kill()
    first.wait()
    release.touch()
    second = await start_worker(server.url, "--lease=1")
    assert await asyncio.gather(*jobs) == [second.pid] * 20
    assert await status(server.url) == {"backlog": 0, "in_flight": 0, "failed": 0}


async def test_jobs_and_waiters_survive_a_killed_server(
    server, cluster, start_worker, path, release
):
    await start_worker(server.url, "--workers=5", "--lease=2")
    jobs = [await cluster.submit(wait_for_file, path, str(release)) for _ in range(30)]
    waiting = asyncio.gather(*jobs)
    await until(lambda: len(notes(path)) == 5)
    server.kill()
    release.touch()
    late = asyncio.create_task(cluster.run(send, "while it was down"))
    await asyncio.sleep(0.5)
    server.start()
    assert len(await waiting) == 30
    assert (await late).to == "while it was down"


async def test_a_worker_renews_its_leases_as_it_reconnects(server, start_worker, cluster, path):
    await start_worker(server.url, "--lease=500")  # no ordinary heartbeat will be due
    await cluster.submit(work, path, "", 500)
    await until(lambda: notes(path))
    server.kill()
    server.start()
    async with await nats.connect(server.url) as client:
        acks = await client.subscribe("$JS.ACK.>")
        assert (await acks.next_msg(timeout=30)).data == b"+WPI"


async def test_a_worker_outlives_a_server_that_lost_its_store(server, start_worker):
    await start_worker(server.url)
    server.kill()
    shutil.rmtree(server.store)
    server.start()
    async with app.connect(server.url) as cluster:
        assert (await cluster.run(send, "a")).to == "a"


async def test_a_worker_exits_once_its_connection_is_closed_for_good(server, start_worker):
    worker = await start_worker(server.url, app="tests.distributed.mail:impatient")
    server.kill()
    assert await asyncio.to_thread(worker.wait) == 1
    assert "connection to NATS is closed" in worker.log.read_text()


async def test_suspects_run_one_at_a_time_and_hold_up_nothing(server, cluster, start_worker, path):
    first = await start_worker(server.url, "--grace=0")
    jobs = [await cluster.submit(work, path, "", 500) for _ in range(20)]
    await until(lambda: len(notes(path)) == 20)
    first.terminate()
    await asyncio.to_thread(first.wait)
    async with await nats.connect(server.url) as client:
        progress = await client.jetstream().key_value("asyncpool_mail_progress")
        for job in jobs:
            await progress.put(job.id, b'{"v":1,"strikes":2}')
    await start_worker(server.url, "--workers=3")
    assert (await cluster.run(send, "a")).to == "a"
    await until(lambda: len(notes(path)) > 20)
    assert len(notes(path)) == 21


async def test_only_jobs_that_run_count_against_a_rate(server, cluster, start_worker, path):
    await start_worker(server.url)
    for _ in range(3):
        await cluster.submit(send, "a", lane="slow", delay=3600)
    await asyncio.sleep(0.6)  # past a few polls
    jobs = [await cluster.submit(work, path, "", 0, lane="slow") for _ in range(3)]
    await asyncio.gather(*jobs[:2])
    assert await status(server.url, "slow") == {"backlog": 1, "in_flight": 3, "failed": 0}


async def test_many_large_jobs_do_not_overrun_the_connection(server, cluster, start_worker):
    jobs = [await cluster.submit(work, os.devnull, "x" * 900_000, 0) for _ in range(120)]
    worker = await start_worker(server.url, "--workers=1000", "--lease=500")
    assert await asyncio.gather(*jobs) == [worker.pid] * 120
    assert "trouble" not in worker.log.read_text()


async def test_a_result_arrives_though_its_announcement_was_missed(server, cluster):
    job = await cluster.submit(send, "a")
    waiting = asyncio.ensure_future(job)
    await asyncio.sleep(0.1)
    async with await nats.connect(server.url) as client:
        results = await client.jetstream().key_value("asyncpool_mail_results")
        await results.create(job.id, b'{"v":1,"task":"send","value":{"to":"b","copies":1}}')
    assert (await waiting).to == "b"


async def test_a_job_longer_than_its_lease_runs_once(server, cluster, start_worker, path):
    await asyncio.gather(*(start_worker(server.url, "--lease=1.5") for _ in range(2)))
    await cluster.run(work, path, "", 4)
    assert len(notes(path)) == 1


async def test_the_first_result_wins(server, cluster, start_worker, path, release):
    frozen = await start_worker(server.url, "--lease=1")
    job = await cluster.submit(wait_for_file, path, str(release))
    await until(lambda: notes(path))
    frozen.send_signal(signal.SIGSTOP)
    release.touch()
    other = await start_worker(server.url, "--lease=1")
    assert await job == other.pid
    frozen.send_signal(signal.SIGCONT)
    frozen.terminate()
    assert await asyncio.to_thread(frozen.wait) == 0
    assert await cluster.job(job.id) == other.pid


async def test_sigterm_finishes_what_it_can_and_hands_back_the_rest(
    server, cluster, start_worker, path, release
):
    first = await start_worker(server.url, "--workers=2", "--lease=500", "--grace=2")
    quick = await cluster.submit(wait_for_file, path, f"{release}quick")
    slow, waiting = [await cluster.submit(wait_for_file, path, str(release)) for _ in range(2)]
    await until(lambda: len(notes(path)) == 2)
    first.terminate()
    await until(lambda: "stopping" in first.log.read_text())
    release.with_name("releasequick").touch()
    assert (await asyncio.to_thread(first.wait), await quick) == (0, first.pid)
    release.touch()
    second = await start_worker(server.url, "--lease=5")  # far sooner than the lease
    assert [await slow, await waiting] == [second.pid] * 2
    assert "kept the longer lease" in second.log.read_text()


async def test_hand_backs_are_no_crashes(server, cluster, start_worker, path, release):
    job = await cluster.submit(wait_for_file, path, str(release))
    for round_number in range(1, 7):
        worker = await start_worker(server.url, "--grace=0")
        await until(lambda n=round_number: len(notes(path)) == n)
        worker.terminate()
        await asyncio.to_thread(worker.wait)
    release.touch()
    assert (await start_worker(server.url)).pid == await job


async def test_a_job_is_not_handed_back_while_its_thread_runs(server, cluster, start_worker, path):
    first = await start_worker(server.url, "--grace=0")
    job = await cluster.submit(mail.block_for, path, 2)
    await until(lambda: notes(path))
    await start_worker(server.url)
    first.terminate()
    await job
    assert [label for label, _, _ in notes(path)][:2] == ["began", "ended"]


async def test_a_job_that_kills_workers_fails_alone(server, cluster, start_worker, path):
    bystanders = [await cluster.submit(work, path, str(n), 0.3) for n in range(3)]
    killer = await cluster.submit(misbehave, "kill")
    supervisor = await start_worker(server.url, "--processes=2", "--lease=1")
    with pytest.raises(RemoteError, match="WorkerLost"):
        await killer
    assert len(await asyncio.gather(*bystanders)) == 3
    assert killer.id in (await command("failed", server.url)).stdout
    supervisor.terminate()
    assert await asyncio.to_thread(supervisor.wait) == 0


async def test_workers_stop_when_their_supervisor_is_killed(server, start_worker):
    supervisor = await start_worker(server.url, "--processes=2")
    await until(lambda: supervisor.log.read_text().count("worker ready") == 2)
    os.kill(supervisor.pid, signal.SIGKILL)
    assert await until(lambda: supervisor.log.read_text().count("worker stopping") == 2)


@pytest.mark.parametrize("processes", [1, 2])
async def test_sigterm_to_every_process_lets_a_process_task_finish(
    server, cluster, start_worker, path, processes
):
    worker = await start_worker(server.url, f"--processes={processes}")
    job = await cluster.submit(mail.compute_for, path, 1)
    await until(lambda: notes(path))
    for process in (main := psutil.Process(worker.pid)), *main.children(recursive=True):
        process.terminate()
    assert await asyncio.to_thread(worker.wait) == 0
    assert [await asyncio.wait_for(job, 10)] == [pid for _, pid, _ in notes(path)]


async def test_a_second_signal_to_the_supervisor_skips_the_grace(
    server, cluster, start_worker, path
):
    supervisor = await start_worker(server.url, "--processes=2", "--grace=600")
    await cluster.submit(mail.compute_for, path, 600)
    ((_, pid, _),) = await until(lambda: notes(path))
    supervisor.terminate()
    await until(lambda: "worker stopping" in supervisor.log.read_text())
    supervisor.terminate()
    assert await asyncio.to_thread(supervisor.wait) == 0
    assert not psutil.pid_exists(pid)


async def test_a_worker_that_is_still_importing_stops_with_its_supervisor(server, tmp_path, path):
    (tmp_path / "slow.py").write_text(
        "import multiprocessing, time\n"
        "from tests.distributed.mail import app, note\n"
        f"if multiprocessing.parent_process(): note({path!r}); time.sleep(600)"
    )
    arguments = "-m", "asyncpool", "worker", "slow:app", "--processes=2", "--url", server.url
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    supervisor = await asyncio.create_subprocess_exec(sys.executable, *arguments, env=environment)
    await until(lambda: len(notes(path)) == 2)
    supervisor.terminate()
    assert await supervisor.wait() == 0


async def test_a_tasks_timeout_does_not_count_its_wait_for_a_process(
    server, cluster, start_worker, path
):
    await start_worker(server.url)
    cpus = len(os.sched_getaffinity(0))
    jobs = [await cluster.submit(mail.compute_for, path, 1.5) for _ in range(cpus)]
    await until(lambda: len(notes(path)) == cpus)
    patient = await cluster.submit(mail.compute_for, path, 0, timeout=1)
    slow = await cluster.submit(mail.compute_for, path, 600, timeout=1)
    assert await patient in await asyncio.gather(*jobs)
    with pytest.raises(RemoteError, match="JobTimeout"):
        await slow


async def test_a_task_that_exits_does_not_stop_its_worker(server, cluster, start_worker):
    worker = await start_worker(server.url)
    with pytest.raises(RemoteError, match="SystemExit"):
        await cluster.run(misbehave, "exit")
    assert worker.poll() is None


async def test_a_worker_fetches_only_what_it_can_start(
    server, cluster, start_worker, path, release
):
    for lane, count in [("default", 20), ("small", 2)]:
        for _ in range(count):
            await cluster.submit(wait_for_file, path, str(release), lane=lane)
    await start_worker(server.url, "--workers=5", "--lanes=default,small")
    await until(lambda: len(notes(path)) == 5)
    assert await status(server.url) == {"backlog": 16, "in_flight": 4, "failed": 0}
    assert await status(server.url, "small") == {"backlog": 1, "in_flight": 1, "failed": 0}


async def test_lanes_share_a_worker_by_weight(server, cluster, start_worker, path):
    lanes = ["default", "premium"] * 100
    jobs = [await cluster.submit(work, path, lane, 0.03, lane=lane) for lane in lanes]
    await start_worker(server.url, "--workers=5")
    await asyncio.gather(*jobs)
    assert 70 <= Counter(label for label, _, _ in notes(path)[:100])["premium"] <= 88

"""One run: load, faults, recovery, drain and audit."""

import asyncio
import signal
import time

from tests.chaos import load
from tests.chaos.ledger import Ledger
from tests.chaos.processes import Fleet
from tests.chaos.schedule import Schedule
from tests.chaos.verdict import LEAST_PACE, Findings, judge
from tests.chaos.waiting import within

PATIENCE = 60  # seconds, for each stage after the faults
PACE_WINDOW = 10  # seconds, so that one lucky burst is no recovery


async def run(store, folder, options):
    """Print the faults and a report, and return whether everything held."""
    title = f"{store.description}, seed {options.seed}, {options.seconds:g} s of faults"
    print(title)
    ledger = Ledger(folder)
    with Fleet(store, folder, ledger, options) as fleet:
        if not await start(fleet.workers, fleet):
            return False
        await store.spoil_statistics()
        if not await start(fleet.producers, fleet):
            return False
        schedule = Schedule(store, fleet, ledger, options.seed)
        await schedule.run(options.seconds)
        print("Healed. Measuring the pace.")
        pace, recovery_seconds = await recovered_pace(ledger)
        recovered_at = time.time()
        backlog_under_load = await store.backlog()
        print("Draining, then reading every result.")
        await drain(store, fleet, ledger)
        failed_ids = await read_back(fleet, ledger)
        await within(PATIENCE, lambda: is_empty(store), every=1)
        left = await store.backlog()
    await store.audit()
    findings = Findings(
        title=title,
        faults=schedule.counts,
        pace=pace,
        recovery_seconds=recovery_seconds,
        recovered_span=(recovered_at - PACE_WINDOW, recovered_at),
        rules=store.rules,
        backlog_under_load=backlog_under_load,
        failed_ids=failed_ids,
        left=left,
        problems=fleet.problems + store.problems,
    )
    return judge(ledger, findings)


async def start(children, fleet):
    await asyncio.gather(*(child.start_until_ready() for child in children))
    if dead := [child for child in children if not child.running]:
        dead[0].kill()
        print("FAILED:", *fleet.problems)
    return not dead


async def recovered_pace(ledger):
    """The first pace that is good enough, or else the best, and the seconds that it took."""
    began, best = time.time(), 0
    first_runs = {}  # so that duplicates do not pass for progress
    counted = 0
    await asyncio.sleep(PACE_WINDOW)
    while True:
        now, runs = time.time(), ledger.read("runs")
        for record in runs[counted:]:
            first_runs.setdefault((record["label"], record["attempt"]), record["time"])
        counted = len(runs)
        recent = sum(now - PACE_WINDOW < started <= now for started in first_runs.values())
        best = max(best, recent / PACE_WINDOW)
        if best >= LEAST_PACE or now + 1 - began > PATIENCE:
            return best, now - began
        await asyncio.sleep(1)


async def drain(store, fleet, ledger):
    async def drained():
        stopped = {record["name"] for record in ledger.read("stopped_submitting")}
        if any(child.running and child.name not in stopped for child in fleet.producers):
            return False
        attempts = {(record["label"], record["attempt"]) for record in ledger.read("runs")}
        jobs = ledger.read("accepted")
        all_ran = all((job["label"], load.expected_runs(job)) in attempts for job in jobs)
        return all_ran or await is_empty(store)  # a lost job is not worth waiting for

    for producer in fleet.producers:
        producer.terminate(signal.SIGUSR1)
    await within(PATIENCE, drained, every=1)


async def read_back(fleet, ledger):
    """Get every answer into the ledger, and return the ids on the failed list."""
    fleet.reader.start()
    await asyncio.gather(
        fleet.reader.finish(PATIENCE + len(ledger.read("accepted")) / 200),
        *(producer.finish(PATIENCE) for producer in fleet.producers),  # their live waits
    )
    fleet.failed_list.start()
    await fleet.failed_list.finish(PATIENCE)
    return {line.partition(" ")[0] for line in fleet.failed_list.output.read_text().splitlines()}


async def is_empty(store):
    # Twice, as a job that moves from one place to another can slip past a single look.
    return not await store.backlog() and not await store.backlog()

"""The ledger's records of runs and faults, joined up."""

import time
from collections import defaultdict

from tests.chaos import load

SETTLE = 3  # seconds after a fault, for clients to notice and connect again
PROMPTLY = 1  # seconds that anything may take on a busy machine, with no fault


class History:
    def __init__(self, ledger):
        self.jobs = ledger.read("ruled")
        self.answers = {record["id"]: record["answer"] for record in ledger.read("answers")}
        self.cancels = {record["id"]: record for record in ledger.read("cancels")}
        self.flow = defaultdict(list)  # the submits of `plan.FLOW` that were accepted, by rule
        for record in ledger.read("flow"):
            self.flow[record["rule"]].append(record)
        self.steps = defaultdict(list)  # what happened in workflows, by event
        for record in ledger.read("steps"):
            self.steps[record["event"]].append(record)
        self._faults = ledger.read("faults")
        ends = {record["run"]: record for record in ledger.read("ends")}
        deaths = {fault["victim"]: fault["began"] for fault in self._faults}
        waits = {record["run"]: record["began"] for record in ledger.read("waits")}
        resumes = {record["run"]: record for record in ledger.read("resumes")}
        self.runs = []
        self.runs_of = defaultdict(list)  # by label
        for start in sorted(ledger.read("starts"), key=lambda start: start["began"]):
            died = max(start["began"], deaths.get(start["pid"], 0))
            killed = {"ended": died, "succeeded": False, "interrupted": True}
            run = start | ends.get(start["run"], killed) | resumes.get(start["run"], {})
            run["waited"] = waits.get(run["run"])
            self.runs.append(run)
            self.runs_of[run["label"]].append(run)
        # The default lane's jobs are far shorter than a worker's grace.
        self.plain_runs = [
            run | {"began": run["time"], "interrupted": False} for run in ledger.read("runs")
        ]
        self._maybe_cancelled = {job["label"] for job in self.jobs if job["id"] in self.cancels}

    def runs_by_key(self, lane):
        by_key = defaultdict(list)
        for run in self.runs:
            if run["lane"] == lane:
                by_key[run["key"]].append(run)
        return by_key

    def was_calm(self, since, until):
        return not self._faults_in(since, until)

    def was_held_up(self, since, until):
        """Whether a live worker may have been frozen or cut off. Another's death does neither.

        Any frozen process counts, as it may hold a lock in the store.
        """
        return any(fault["victim"] is None for fault in self._faults_in(since, until))

    def may_have_lost_its_lease(self, run):
        """Such a run's outcome is refused, so its job runs again unless it is cancelled."""
        same_attempt = [r for r in self.runs_of[run["label"]] if r["attempt"] == run["attempt"]]
        was_dropped = len(same_attempt) > 1 or run["label"] in self._maybe_cancelled
        return was_dropped and self.was_frozen_too_long(run, run["ended"])

    def may_be_repeated(self, run, by):
        """Whether this run's worker had given cause, by then, to run its job again."""
        return self._was_ended_too_soon(run, by) or self.was_frozen_too_long(run, by)

    def _was_ended_too_soon(self, run, by):
        """A worker that is stopped stores what it finished, if it can reach the store."""
        return any(
            fault["fault"].startswith("kill")
            or run["interrupted"]
            or self.was_held_up(fault["began"], fault["ended"])
            for fault in self._faults
            if fault["victim"] == run["pid"] and fault["began"] <= by
        )

    def was_frozen_too_long(self, run, by):
        """Its last renewal came before the freeze, and an outage may add to its silence."""
        return any(
            freeze["ended"] - freeze["began"] >= load.LEASE / 2
            or any(
                other is not freeze and other["victim"] is None
                for other in self._faults_in(freeze["began"], freeze["ended"] + SETTLE)
            )
            for freeze in self._faults_in(run["began"], by)
            if freeze["frozen"] == run["pid"]
        )

    def _faults_in(self, since, until):
        return [f for f in self._faults if f["began"] <= until and since <= f["ended"] + SETTLE]


def clock(moment):
    return f"{time.strftime('%X', time.localtime(moment))}.{int(moment % 1 * 1000):03}"

"""The ledger's records of the ruled lanes, joined up."""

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
        self._faults = ledger.read("faults")
        ends = {record["run"]: record for record in ledger.read("ends")}
        deaths = {fault["victim"]: fault["began"] for fault in self._faults}
        self.runs = []
        self.runs_of = defaultdict(list)  # by label
        for start in sorted(ledger.read("starts"), key=lambda start: start["began"]):
            died = max(start["began"], deaths.get(start["pid"], 0))
            run = start | ends.get(start["run"], {"ended": died, "succeeded": False})
            self.runs.append(run)
            self.runs_of[run["label"]].append(run)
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
        # A lease is renewed well before half of it has gone.
        return was_dropped and self.was_held_up(run["began"], run["ended"] - load.LEASE / 2)

    def _faults_in(self, since, until):
        return [f for f in self._faults if f["began"] <= until and since <= f["ended"] + SETTLE]


def clock(moment):
    return f"{time.strftime('%X', time.localtime(moment))}.{int(moment % 1 * 1000):03}"

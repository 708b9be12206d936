"""Checks when the jobs ran. Each check yields a line about every breach."""

from math import ceil, inf

from tests.chaos import load
from tests.chaos.rules import plan
from tests.chaos.rules.history import PROMPTLY, clock

BOOKED_AHEAD = 0.05  # seconds
LEAST_USE = 0.5  # of a rate, once the faults are over


def over_key_limit(history):
    for lane, limit in plan.KEY_LIMITS.items():
        for key, runs in history.runs_by_key(lane).items():
            leased = [run for run in runs if not history.may_have_lost_its_lease(run)]
            for together in _overlaps(leased):
                if len(together) > limit:
                    labels = ", ".join(run["label"] for run in together)
                    yield f"{lane}: key {key} at {clock(together[-1]['began'])}: {labels}"


def over_key_rate(history):
    for key, runs in history.runs_by_key("key_rate").items():
        yield from (f"key {key}: {line}" for line in _too_fast(runs, plan.KEY_RATE))


def over_rate(history):
    return _too_fast([run for run in history.runs if run["lane"] == "rate"], plan.RATE)


def overtaken(history):
    """A job must not wait while one of its key starts that has a lower priority."""
    runs = {lane: history.runs_by_key(lane) for lane in plan.LANES}
    for job in history.jobs:
        if not job["priority"] or job["after"] or not history.runs_of[job["label"]]:
            continue
        ready, began = job["accepted"], history.runs_of[job["label"]][0]["began"]
        if began - ready < 2 * PROMPTLY:
            continue
        for run in runs[job["lane"]][job["key"]]:
            if (
                ready + PROMPTLY < run["began"] < began - PROMPTLY
                and run["priority"] < job["priority"]
                # A fault can hold either claim up, or lose it for a lease.
                and history.was_calm(ready, run["began"] + PROMPTLY)
            ):
                yield f"{job['label']} by {run['label']} at {clock(run['began'])}"
                break


def not_reached(history, rules, since, until):
    """A place that a fault left taken would pass every other check, as would an idle lane."""
    recent = [run for run in history.runs if since <= run["began"] <= until]
    for lane, limit in plan.KEY_LIMITS.items():
        for key in plan.keys_for(rules) if lane in rules else ():
            runs = [run for run in recent if (run["lane"], run["key"]) == (lane, key)]
            if (most := max(map(len, _overlaps(runs)), default=0)) < limit:
                yield f"{lane}: key {key} ran {most} at most"
    for lane, rate in ("rate", plan.RATE), ("key_rate", plan.KEY_RATE * len(plan.KEYS)):
        pace = sum(run["lane"] == lane for run in recent) / (until - since)
        if lane in rules and pace < LEAST_USE * rate:
            yield f"{lane}: {pace:.1f} starts/s of {rate}"


def _overlaps(runs):
    """At each start, the runs that are under way."""
    together = []
    for span in sorted(_at_work(runs), key=lambda span: span["began"]):
        together = [other for other in together if other["ended"] > span["began"]] + [span]
        yield together


def _at_work(runs):
    """A task lends its place for as long as it awaits a job, so that time is cut out."""
    for run in runs:
        yield run | {"ended": run["waited"] or run["ended"]}
        if "resumed" in run:
            yield run | {"began": run["resumed"]}


def _too_fast(runs, rate):
    """Over every span, reruns included. A worker that was held up starts its booked jobs late."""
    allowed = 1 + load.WORKERS * (1 + ceil(rate * BOOKED_AHEAD))
    paid_up_at = -inf
    for run in runs:
        if paid_up_at <= run["began"]:
            paid_up_at, first, starts = run["began"], run["began"], 0
        paid_up_at += 1 / rate
        starts += 1
        if (paid_up_at - run["began"]) * rate > allowed:
            yield f"{starts} starts in {run['began'] - first:.3f} s from {clock(first)}"
            paid_up_at = -inf

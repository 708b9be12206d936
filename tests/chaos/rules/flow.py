"""Checks `key_order`, `unique`, `debounce`, batches and ticks. Each yields a line for a breach."""

from collections import defaultdict
from itertools import pairwise

from tests.chaos.rules import outcomes, plan
from tests.chaos.rules.history import clock


def out_of_order(history):
    for earlier, later in _neighbours(history, "key_order"):
        if later["number"] < earlier["number"] or later["began"] < earlier["ended"]:
            yield f"{later['label']} at {clock(later['began'])}, after {earlier['label']}"


def unfinished_twins(history):
    """A job is unfinished from before its submit returns until after a run of it has succeeded."""
    spans = defaultdict(list)
    for job in history.flow["unique"]:
        ends = [run["ended"] for run in history.runs_of[job["label"]] if run["succeeded"]]
        if job["is_new"] != bool(ends):
            yield f"{job['label']} has is_new={job['is_new']}, and succeeded {len(ends)} times"
        elif ends and job["accepted"] < min(ends):
            spans[job["group"]].append((job["accepted"], min(ends), job["label"]))
    for each in spans.values():
        for (_, ended, first), (accepted, _, second) in pairwise(sorted(each)):
            if accepted < ended:
                yield f"{first} and {second} at {clock(accepted)}"


def wrong_debounces(history):
    for earlier, later in _neighbours(history, "debounce"):
        if later["began"] < earlier["ended"]:
            yield f"{later['label']} at {clock(later['began'])}, beside {earlier['label']}"
    ran = defaultdict(list)
    for run in history.runs:
        if run.get("rule") == "debounce" and run["succeeded"]:
            ran[run["group"]].append(run["number"])
    for group, last in {job["group"]: job for job in history.flow["debounce"]}.items():
        if max(ran[group], default=-1) < last["number"]:
            yield f"{last['label']} was the last change, and never ran"


def wrong_batches(history):
    members, thens = defaultdict(set), defaultdict(set)
    for run in history.runs:
        if run.get("rule") == "batch" and run["succeeded"]:
            members[run["group"]].add(run["label"])
        elif run.get("rule") == "then":
            thens[run["group"]].add(run["label"])
            if len(members[run["group"]]) < plan.BATCH_SIZE:
                yield f"{run['group']} was followed too soon, at {clock(run['began'])}"
    for name in {batch["group"] for batch in history.flow["batch"]} | thens.keys():
        if (len(members[name]), len(thens[name])) != (plan.BATCH_SIZE, 1):
            yield f"{name} had {len(members[name])} jobs, and {len(thens[name])} that followed"


def repeated_ticks(history):
    """A second job for a tick would have its id, and so look like a run that had no cause."""
    return (line for line in outcomes.needless_reruns(history) if line.startswith("schedule-"))


def _neighbours(history, rule):
    groups = defaultdict(list)
    for run in history.runs:
        if run.get("rule") == rule and not history.may_have_lost_its_lease(run):
            groups[run["group"]].append(run)
    return (pair for runs in groups.values() for pair in pairwise(runs))

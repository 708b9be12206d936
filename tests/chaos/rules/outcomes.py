"""Checks what the jobs came to. Each check yields a line about every breach."""

from collections import defaultdict

from tests.chaos import load
from tests.chaos.rules.history import PROMPTLY, clock


def wrong_results(history):
    for job in history.jobs:
        answer = history.answers.get(job["id"], {"missing": "not read"})
        if job["name"] or (_is_cancelled(answer) and job["id"] in history.cancels):
            continue  # these have checks of their own
        if any("value" not in history.answers.get(needed, {}) for needed in job["after"] or ()):
            is_right = answer.get("error") == "DependencyFailed"
        else:
            is_right = answer == load.right_answer(job)
        if not is_right:
            yield f"{job['id']} {job['label']}: {answer}"


def wrong_child_results(history):
    for run in history.runs:
        if "answer" in run and run["answer"] != load.right_answer(run["child"]):
            yield f"{run['label']} at {clock(run['resumed'])}: {run['answer']}"


def needless_reruns(history):
    """Of the runs of one attempt, all but one must have been on a worker that was at fault."""
    attempts = defaultdict(list)
    for run in history.plain_runs + history.runs:
        attempts[run["label"], min(run["attempt"], load.expected_runs(run))].append(run)
    for (label, attempt), runs in attempts.items():
        if len(runs) == 1:
            continue
        last = max(run["began"] for run in runs)
        healthy = [run for run in runs if not history.may_be_repeated(run, by=last)]
        if len(healthy) > 1:
            starts = ", ".join(f"{clock(run['began'])} in {run['pid']}" for run in healthy)
            yield f"{label}, attempt {attempt}: {starts}"


def ran_too_soon(history):
    labels = {job["id"]: job["label"] for job in history.jobs}
    for run in history.runs:
        for needed in run["after"] or ():
            has_succeeded = "value" in history.answers.get(needed, {}) and any(
                earlier["succeeded"] and earlier["ended"] <= run["began"]
                for earlier in history.runs_of[labels[needed]]
            )
            if not has_succeeded:
                yield f"{run['label']} at {clock(run['began'])} needs {labels[needed]}"


def split_ids(history):
    """Each submit of an id has its own label, so a rerun cannot be taken for a second job."""
    labels = defaultdict(set)
    for run in history.runs:
        labels[run["name"]].add(run["label"])
    for name, job_id in {job["name"]: job["id"] for job in history.jobs if job["name"]}.items():
        answer = history.answers.get(job_id)
        if [{"value": load.value_of(label)} for label in labels[name]] != [answer]:
            yield f"{name} ran as {sorted(labels[name])}: {answer}"


def wrong_cancels(history):
    for job, cancel in _answered_cancels(history):
        if cancel["answer"] != _is_cancelled(answer := history.answers.get(job["id"], {})):
            yield f"{job['id']} {job['label']}: cancel() gave {cancel['answer']}, then {answer}"


def ran_after_cancel(history):
    for job, cancel in _answered_cancels(history):
        limit = cancel["answered"] + PROMPTLY
        if cancel["answer"] and not history.was_held_up(cancel["asked"], limit):
            for run in history.runs_of[job["label"]]:
                if run["ended"] > limit:
                    late = run["ended"] - cancel["answered"]
                    yield f"{job['label']} ran until {late:.1f} s after {clock(cancel['answered'])}"


def _answered_cancels(history):
    for job in history.jobs:
        if (cancel := history.cancels.get(job["id"])) and cancel["answer"] is not None:
            yield job, cancel


def _is_cancelled(answer):
    return answer.get("missing") == "JobCancelled"

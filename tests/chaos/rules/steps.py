"""Checks the workflows. Each check yields a line about every breach."""

from collections import defaultdict

from tests.chaos.rules.history import clock


def repeated_steps(history):
    """A worker that was frozen may have lost the job, and not know that yet."""
    returns = _returns(history)
    for call in history.steps["called"]:
        first = min((each["at"] for each in returns[call["label"], call["name"]]), default=None)
        if first and first < call["at"] and not history.was_frozen_too_long(call, call["at"]):
            yield f"{call['label']} {call['name']} at {clock(call['at'])}"


def split_values(history):
    """Each call has a value of its own, so a write by a worker that lost its claim would show."""
    for (label, name), returns in _returns(history).items():
        if len(values := {each["value"] for each in returns}) > 1:
            yield f"{label} {name}: {values}"


def wrong_results(history):
    seen = defaultdict(dict)
    for each in history.steps["returned"]:
        seen[each["label"]][each["name"]] = each["value"]
    for job in history.steps["submitted"]:
        label, answer = job["label"], history.answers.get(job["id"])
        values = seen[label]
        if answer != {"value": values} or len(values) != 7 or values["sure"] != label:
            yield f"{label}: {answer}"


def lost_messages(history):
    """A send that got no answer may have been taken."""
    sends = defaultdict(dict)
    for send in history.steps["sent"]:
        sends[send["label"]][send["value"]] = send["is_taken"]
    for (label, name), (first, *_) in _returns(history).items():
        if name == "race":
            taken = [value for value, is_taken in sends[label].items() if is_taken]
            unknown = [value for value, is_taken in sends[label].items() if is_taken is None]
            if first["value"] not in (taken or [None, *unknown]) or len(taken) > 1:
                yield f"{label} got {first['value']}, and took {taken}"


def _returns(history):
    returns = defaultdict(list)
    for each in history.steps["returned"]:
        returns[each["label"], each["name"]].append(each)
    return returns

"""Which checks go with which rule, and how much each had to go on."""

from collections import Counter

from tests.chaos.rules import limits, outcomes
from tests.chaos.rules.history import History

CHECKS = [
    ("key_limit", "over key_limit", limits.over_key_limit),
    ("key_rate", "over key_rate", limits.over_key_rate),
    ("rate", "over rate", limits.over_rate),
    ("priority", "overtaken", limits.overtaken),
    ("after", "ran before its after", outcomes.ran_too_soon),
    ("id", "not one job for an id", outcomes.split_ids),
    ("cancel", "wrong cancel", outcomes.wrong_cancels),
    ("cancel", "ran after cancel", outcomes.ran_after_cancel),
    ("await", "wrong result of a child", outcomes.wrong_child_results),
    ("lease", "rerun of a healthy job", outcomes.needless_reruns),
]


def judge_rules(ledger, rules, recovered_span):
    """Counts of what was tried, and for each way to break a rule, a line about each breach."""
    history = History(ledger)
    submits = Counter(job["name"] for job in history.jobs if job["name"])
    tried = {
        "accepted": len(history.jobs),
        "cancelled": sum(bool(cancel["answer"]) for cancel in history.cancels.values()),
        "awaited by tasks": sum("answer" in run for run in history.runs),
        "repeated ids": sum(count > 1 for count in submits.values()),
    }
    if "after" in rules:
        tried["with after"] = sum(bool(job["after"]) for job in history.jobs)
    return tried, {
        "wrong ruled result": list(outcomes.wrong_results(history)),
        **{name: list(check(history)) for rule, name, check in CHECKS if rule in rules},
        "limit not reached": list(limits.not_reached(history, rules, *recovered_span)),
    }

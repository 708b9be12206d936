"""Which checks go with which rule, and how much each had to go on."""

from collections import Counter

from tests.chaos.rules import flow, limits, outcomes, plan, steps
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
    ("key_order", "out of order", flow.out_of_order),
    ("unique", "two jobs for a value", flow.unfinished_twins),
    ("debounce", "wrong debounce", flow.wrong_debounces),
    ("batch", "wrong batch", flow.wrong_batches),
    ("schedule", "two jobs for a tick", flow.repeated_ticks),
    ("steps", "step ran again", steps.repeated_steps),
    ("steps", "two values for a step", steps.split_values),
    ("steps", "lost message", steps.lost_messages),
    ("steps", "wrong workflow result", steps.wrong_results),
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
    for rule in set(rules) & set(plan.FLOW):
        tried[rule] = sum(run.get("rule") == rule for run in history.runs)
    if "steps" in rules:
        races = {x["label"]: x["value"] for x in history.steps["returned"] if x["name"] == "race"}
        tried["workflows that timed out"] = timed_out = list(races.values()).count(None)
        tried["workflows with a winner"] = len(races) - timed_out
    return tried, {
        "wrong ruled result": list(outcomes.wrong_results(history)),
        **{name: list(check(history)) for rule, name, check in CHECKS if rule in rules},
        "limit not reached": list(limits.not_reached(history, rules, *recovered_span)),
    }

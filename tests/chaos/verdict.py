"""Compares the ledger with what was promised, and prints the report."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.chaos import load
from tests.chaos.rules.verdict import judge_rules

LEAST_PACE = 0.7 * load.IDEAL_PACE
EXAMPLES = 3


@dataclass
class Findings:
    """What a run saw that is not in its ledger."""

    title: str
    faults: Counter
    pace: float
    recovery_seconds: float
    recovered_span: tuple
    rules: tuple
    backlog_under_load: dict
    failed_ids: set
    left: dict
    problems: list


def judge(ledger, findings):
    accepted, refused = ledger.read("accepted"), ledger.read("refused")
    awaited = sum(job["awaited"] for job in accepted)
    starts = defaultdict(list)
    for run in ledger.read("runs"):
        starts[run["label"]].append(run["time"])
    duplicates = sum(
        max(0, len(starts[job["label"]]) - load.expected_runs(job)) for job in accepted + refused
    )
    tried, broken_rules = judge_rules(ledger, findings.rules, findings.recovered_span)
    breaches = _breaches(ledger, starts, findings.failed_ids) | broken_rules
    if "on_failure" in findings.rules:
        heard = {record["id"] for record in ledger.read("heard")}
        breaches["failed or heard, not both"] = sorted(heard ^ findings.failed_ids)

    print(f"\n{findings.title}")
    _row("faults", f"{findings.faults.total()}: {_counts(findings.faults)}")
    _row("accepted", f"{len(accepted)} ({awaited} awaited live; {len(refused)} more refused)")
    _row("in ruled lanes", _counts(tried))
    for kind, examples in breaches.items():
        _row(kind, len(examples))
        for example in examples[:EXAMPLES]:
            print(f"    {example}")
    _row("duplicates", duplicates)
    _row("stored under load", _counts(findings.backlog_under_load))
    _row("left in store", _counts(findings.left))
    _row(
        "recovered pace",
        f"{findings.pace:.0f} runs/s, {findings.pace / load.IDEAL_PACE:.0%} of ideal, "
        f"within {findings.recovery_seconds:.0f} s",
    )

    conditions = {
        "no job was accepted": not accepted,
        "no job was awaited live": not awaited,
        "a rule was not tried": not all(tried.values()),
        "no fault was dealt": not findings.faults,
        "the pace did not recover": findings.pace < LEAST_PACE,
        "the store is not empty": findings.left,
        **breaches,
    }
    failures = [failure for failure, found in conditions.items() if found] + findings.problems
    print(f"FAILED: {'; '.join(failures)}" if failures else "PASSED")
    return not failures


def _breaches(ledger, starts, failed_ids):
    """For each way in which a job can go wrong, a line about each job that did."""
    answers, live_answers = (
        {record["id"]: record["answer"] for record in ledger.read(kind)}
        for kind in ("answers", "live_answers")
    )
    victims = {fault["victim"] for fault in ledger.read("faults")}
    never_ran, no_result, unread, wrong, wrong_live, unanswered, misfiled, early = (
        [] for _ in range(8)
    )
    for job in ledger.read("accepted"):
        right, started = load.right_answer(job), starts[job["label"]]
        answer, live_answer = answers.get(job["id"]), live_answers.get(job["id"])
        if answer is None:
            unread.append(_describe(job))
        elif "missing" in answer:
            (no_result if started else never_ran).append(_describe(job, answer["missing"]))
        elif answer != right:
            wrong.append(_describe(job, answer))
        elif load.fails_for_good(job) != (job["id"] in failed_ids):
            misfiled.append(_describe(job, "listed" if job["id"] in failed_ids else "not listed"))
        if live_answer is None:
            if job["awaited"] and job["pid"] not in victims:
                unanswered.append(_describe(job))
        elif live_answer != right:
            wrong_live.append(_describe(job, live_answer))
        if job["delay"] and started and (ahead := _due(job) - min(started)) > 0:
            early.append(_describe(job, f"by {ahead:.3f} s"))
    return {
        "lost, never ran": never_ran,
        "lost, ran but no result": no_result,
        "not read in time": unread,
        "wrong result": wrong,
        "wrong live answer": wrong_live,
        "no live answer": unanswered,
        "wrong on failed list": misfiled,
        "ran early": early,
    }


def _due(job):
    return job["submitted"] + job["delay"]


def _describe(job, detail=""):
    submitted = time.strftime("%X", time.localtime(job["submitted"]))
    return (
        f"{job['id']} {job['label']} submitted {submitted} "
        f"delay={job['delay']:.1f} failures={job['failures']} {detail}"
    ).strip()


def _counts(counts):
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items())) or "nothing"


def _row(name, value):
    print(f"  {name:24} {value}")

"""The shape of the load, and what each job must come to."""

from zlib import crc32

APP_NAME = "chaos"
QUEUE_SIZE = 200
PRODUCERS = 3
SUBMITTERS = 4  # in each producer
WORKERS = 2
SLOTS = 25  # in each worker
LEASE = 4
LONG_OUTAGE = (1.3 * LEASE, 1.6 * LEASE)  # the least and the most seconds
JOB_SECONDS = 0.4  # long beside a claim, so that a busy machine can keep the pace
ATTEMPTS = 3
IDEAL_PACE = WORKERS * SLOTS / JOB_SECONDS


def longest_delay(seconds_of_faults):
    """The end of a run waits for the last delayed job, so a short run has short delays."""
    return min(max(seconds_of_faults / 4, 2), 20)


def draw_job(label, random, longest_delay):
    return {
        "label": label,
        "failures": random.choices([0, 1, 2, ATTEMPTS], [94, 3, 2, 1])[0],
        "delay": random.uniform(1, longest_delay) if random.random() < 0.02 else 0,
        "awaited": random.random() < 0.05,
    }


def value_of(label):
    return crc32(label.encode())


def fails_for_good(job):
    return job["failures"] >= ATTEMPTS


def expected_runs(job):
    return min(job["failures"] + 1, ATTEMPTS)


def right_answer(job):
    if fails_for_good(job):
        return {"error": "PlannedFailure", "message": job["label"]}
    return {"value": value_of(job["label"])}

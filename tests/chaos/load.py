"""The shape of the load, and what each job must come to."""

from zlib import crc32

APP_NAME = "chaos"
QUEUE_SIZE = 200
PRODUCERS = 3
SUBMITTERS = 4  # in each producer
WORKERS = 2
SLOTS = 5  # in each worker
LEASE = 4
JOB_SECONDS = 0.05
ATTEMPTS = 3
IDEAL_PACE = WORKERS * SLOTS / JOB_SECONDS


def draw_job(label, random):
    return {
        "label": label,
        "failures": random.choices([0, 1, 2, ATTEMPTS], [94, 3, 2, 1])[0],
        "delay": random.uniform(1, 20) if random.random() < 0.02 else 0,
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

"""The shape of the ruled load. Without its rule, each lane could go far past it."""

import json
import os
from typing import NamedTuple

ON_EVERY_STORE = ("rate", "id", "cancel", "await")
ON_SQL = (*ON_EVERY_STORE, "key_limit", "key_rate", "priority", "after", "lease", "on_failure")
FLOW = ("key_order", "unique", "debounce", "batch", "schedule")
ON_SQL += (*FLOW, "steps")
ALWAYS_IN_FORCE = ("await", "lease", "batch", "schedule")  # no setting turns these off

PRODUCERS = 2
QUEUE_SIZE = 40
KEYS = ("a", "b", "c")
KEY_LIMITS = {"key_limit": 2, "await": 1}  # by lane. At 1, a child needs its parent's place.
KEY_RATE = 4
RATE = 30
IDS_A_SECOND = 5
TOP_PRIORITY = 2
DEBOUNCE = 0.1
BATCH_SIZE = 8
TICK_EVERY = 0.5
RACE = 0.5  # seconds for which a workflow waits for two messages, each sent within twice that
LINGER = 4  # seconds that a job runs for if it is to be cancelled while it does


class Shape(NamedTuple):
    slots: int  # in each worker
    seconds: float


# Each is named after the rule that it is there for.
LANES = {
    "key_limit": Shape(6, 0.25),
    "key_rate": Shape(3, 0.02),
    "rate": Shape(3, 0.02),
    "id": Shape(2, 0.02),
    "await": Shape(2, 0.1),
    "key_order": Shape(3, 0.05),
    "unique": Shape(4, 0.1),  # and the rest of `FLOW`
    "steps": Shape(4, 0.05),
}


def lanes_for(rules):
    return {name: shape for name, shape in LANES.items() if name in rules}


def keys_for(rules):
    return KEYS if "key_limit" in rules else [None]


def rules_of_this_child():
    """Those that are checked, and those that are in force: `--without` makes them differ."""
    checked, without = json.loads(os.environ["CHAOS_RULES"])
    return set(checked), set(checked) - set(without)

"""A job's phases. They are ordered, so a range test tells waiting from running from finished."""

from typing import Final

NEW: Final = 0  # not in the scheduler: not yet submitted, or withdrawn while it was blocked
DELAYED: Final = 1  # or backing off
READY: Final = 2
SUSPENDED: Final = 3  # at a checkpoint: it has a task and its key's place, but is not running
RUNNING: Final = 4
PREEMPTED: Final = 5  # these three are still running, and their task has been cancelled once
TIMED_OUT: Final = 6
CANCELLING: Final = 7
SUCCEEDED: Final = 8
FAILED: Final = 9
CANCELLED: Final = 10
EXPIRED: Final = 11
DROPPED: Final = 12

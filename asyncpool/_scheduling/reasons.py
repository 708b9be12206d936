"""What a job waits for, in words. It only reads, so any thread may ask."""

from asyncpool._base.timing import EPSILON
from asyncpool._scheduling.entry import NOT_YET, Entry
from asyncpool._scheduling.phases import DELAYED, SUSPENDED
from asyncpool._scheduling.scheduler import Scheduler


def waits_for(scheduler: Scheduler, entry: Entry, now: float) -> str:
    """Of several things that hold it back, the first that is tested here."""
    capacity, lane = scheduler.capacity, scheduler.lanes[entry.spec.lane]
    if scheduler.is_blocked(entry):
        return "room in the queue"
    if entry.phase == DELAYED:
        return "a delay" if entry.started_at == NOT_YET else "a delay before a retry"
    key = None if entry.key is None else lane.keys.known.get(entry.key)
    throttles = [capacity, lane] if key is None else [capacity, lane, key]
    if any(throttle.is_paused(now) for throttle in throttles):
        return "a pause"
    if entry.phase == SUSPENDED:
        return "a worker"
    if key is not None and key.running >= lane.keys.limit:
        return "a key"
    is_limited = any(each.opens_at(entry.spec.cost) > now + EPSILON for each in throttles)
    return "a rate" if is_limited and capacity.free_for(lane) > 0 else "a worker"

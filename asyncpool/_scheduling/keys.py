"""Per-key limits. A key holds its own ready jobs and offers its lane only the best of them."""

from collections.abc import Hashable
from math import inf
from typing import Final

from asyncpool._base.numbers import EPSILON
from asyncpool._base.settings import Lane, Rate, rate_list
from asyncpool._scheduling.heap import Handle, Heap
from asyncpool._scheduling.limits import Throttle
from asyncpool._scheduling.timers import TimerHeap

# The order of a job that goes ahead of every rank, and past a deadlocked key's limit.
PROMOTED: Final = -inf


class Key(Throttle):
    """The ready jobs, the counts and the throttle of one key in one lane."""

    __slots__ = (
        "name",
        "lane",
        "ready",
        "offered",
        "offer",
        "surplus",
        "members",
        "waiting",
        "running",
        "parked",
    )

    def __init__(self, name: Hashable, lane: int, rates: tuple[Rate, ...]) -> None:
        Throttle.__init__(self, rates)
        self.name = name
        self.lane = lane  # its place in the scheduler's list
        self.ready = Heap()
        self.offered: Handle | None = None  # the first of `ready`, while it may start
        self.offer: Handle | None = None  # its copy in the lane's heap
        self.surplus = 0.0  # how many more of `ready` could start as well
        self.members = 0  # unfinished jobs, blocked ones too
        self.waiting = 0
        self.running = 0  # with suspended jobs
        self.parked = 0  # of the running


class Keys:
    """The keys of one lane. `named` creates a key, and `refresh` forgets an idle one."""

    __slots__ = ("known", "limit", "surplus", "deadlocked", "_lane", "_rates", "_offers", "_timers")

    def __init__(self, lane: int, settings: Lane, offers: Heap, timers: TimerHeap) -> None:
        self.known: dict[Hashable, Key] = {}
        self.limit = float(settings.key_limit or inf)
        self.surplus = 0.0  # summed over the keys
        self.deadlocked: set[Key] = set()  # at their limit, with every holder parked
        self._lane = lane
        self._rates = rate_list("key_rate", settings.key_rate)
        self._offers = offers
        self._timers = timers

    def named(self, name: Hashable) -> Key:
        key = self.known.get(name)
        if key is None:
            key = self.known[name] = Key(name, self._lane, self._rates)
        return key

    def could_start_another(self, name: Hashable, cost: float, now: float) -> bool:
        """Whether the key's limits allow one more start beyond those of its ready jobs."""
        key = self.known.get(name)
        if key is None:
            return True
        return min(self.limit - key.running, key.allowance(cost, now)) > key.ready.live

    def refresh(self, key: Key, now: float) -> None:
        """Bring the key's offer up to date. Call this after any change to the key."""
        free = self.limit - key.running
        if key.parked or self.deadlocked:
            free = self._review_deadlock(key, free)

        best = key.ready.handles[0] if free > 0 and key.ready.live else None
        if best is not None and key.restricts:
            cost = best[2].spec.cost
            free = min(free, key.allowance(cost, now))
            if not free:
                best = None
                self._refresh_at(key, key.opens_at(cost))

        if best is not key.offered:
            if key.offer is not None:
                self._offers.discard(key.offer)
            key.offered = best
            key.offer = None if best is None else self._offers.add(best[0], best[1], best[2])
        surplus = 0.0 if best is None or key.ready.live == 1 else min(free, key.ready.live) - 1.0
        if surplus != key.surplus:
            self.surplus += surplus - key.surplus
            key.surplus = surplus
        self.forget_if_idle(key, now)

    def forget_if_idle(self, key: Key, now: float) -> None:
        if key.members or key.running:
            return
        if key.restricts and key.rested_at() > now + EPSILON:
            self._refresh_at(key, key.rested_at())
            return
        if key.timer is not None:
            self._timers.unset(key)
        del self.known[key.name]
        if not self.known:
            self.known.clear()  # a dict keeps its table otherwise

    def forget_all(self) -> None:
        """Drop every key of a closed pool, without waiting until their rates have rested."""
        for key in self.known.values():
            self._timers.unset(key)
        self.known.clear()

    def _review_deadlock(self, key: Key, free: float) -> float:
        """The places that are free, with the one that a deadlocked key lends."""
        if free > 0 or key.parked != key.running:
            self.deadlocked.discard(key)
            return free
        self.deadlocked.add(key)
        return 1.0 if key.ready.live and key.ready.handles[0][0] == PROMOTED else free

    def _refresh_at(self, key: Key, when: float) -> None:
        if when < inf:
            self._timers.set(key, when)

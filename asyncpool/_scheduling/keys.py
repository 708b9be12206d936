"""Per-key limits and order. A key holds its own ready jobs, and offers its lane the best one."""

from collections import OrderedDict
from collections.abc import Hashable
from math import inf
from typing import Any, Final

from asyncpool._base.numbers import EPSILON
from asyncpool._base.settings import Lane, Rate, rate_list
from asyncpool._scheduling.entry import Entry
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
        "limit",
        "ready",
        "offered",
        "offer",
        "surplus",
        "members",
        "waiting",
        "running",
        "parked",
    )

    def __init__(self, name: Hashable, lane: int, limit: float, rates: tuple[Rate, ...]) -> None:
        Throttle.__init__(self, rates)
        self.name = name
        self.lane = lane  # its place in the scheduler's list
        self.limit = limit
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

    __slots__ = (
        "known",
        "surplus",
        "deadlocked",
        "own_limits",
        "own_rates",
        "_lane",
        "_limit",
        "_rates",
        "_offers",
        "_timers",
    )

    def __init__(self, lane: int, settings: Lane, offers: Heap, timers: TimerHeap) -> None:
        self.known: dict[Hashable, Key] = {}
        self.surplus = 0.0  # summed over the keys
        self.deadlocked: set[Key] = set()  # at their limit, with every holder parked
        # From `resize`. They outlast the key's other state, and so are kept apart from it.
        self.own_limits: dict[Hashable, int] = {}
        self.own_rates: dict[Hashable, tuple[Rate, ...]] = {}
        self._lane = lane
        self._limit = _limit_of(settings)
        self._rates = rate_list("key_rate", settings.key_rate)
        self._offers = offers
        self._timers = timers

    def named(self, name: Hashable) -> Key:
        key = self.known.get(name)
        if key is None:
            limit, rates = self._limit, self._rates
            if self.own_limits or self.own_rates:
                limit, rates = self._limits_of(name)
            key = self.known[name] = Key(name, self._lane, limit, rates)
        return key

    def configure(self, settings: Lane) -> list[Key]:
        """Take the lane's new limits for keys. Returns the keys to `update`."""
        before = self._limit, self._rates
        self._limit, self._rates = _limit_of(settings), rate_list("key_rate", settings.key_rate)
        return [] if before == (self._limit, self._rates) else list(self.known.values())

    def set_own(self, name: Hashable, limit: int | None, rates: tuple[Rate, ...] | None) -> None:
        _set_or_drop(self.own_limits, name, limit)
        _set_or_drop(self.own_rates, name, rates)

    def update(self, key: Key, now: float) -> None:
        """Give a key the limits that now apply to it. The caller refreshes it."""
        key.limit, rates = self._limits_of(key.name)
        key.set_rates(rates, now)
        self._timers.unset(key)

    def could_start_another(self, name: Hashable, cost: float, now: float) -> bool:
        """Whether the key's limits allow one more start beyond those of its ready jobs."""
        key = self.known.get(name)
        if key is None:
            return True
        return min(key.limit - key.running, key.allowance(cost, now)) > key.ready.live

    def refresh(self, key: Key, now: float) -> None:
        """Bring the key's offer up to date. Call this after any change to the key."""
        free = key.limit - key.running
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

    def _limits_of(self, name: Hashable) -> tuple[float, tuple[Rate, ...]]:
        limit = self.own_limits.get(name)
        return self._limit if limit is None else float(limit), self.own_rates.get(name, self._rates)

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


def _set_or_drop(table: dict[Hashable, Any], name: Hashable, value: object) -> None:
    if value is not None:
        table[name] = value
    elif table.pop(name, None) is not None and not table:
        table.clear()  # a dict keeps its table otherwise


def _limit_of(settings: Lane) -> float:
    return 1.0 if settings.key_order else float(settings.key_limit or inf)


class KeyOrder:
    """The unfinished jobs of each key under `key_order`. Only a key's first may be queued."""

    __slots__ = ("first", "_later")

    def __init__(self) -> None:
        self.first: dict[Hashable, Entry] = {}
        self._later: dict[Hashable, OrderedDict[Entry, None]] = {}

    def add(self, entry: Entry) -> None:
        if self.first.setdefault(entry.key, entry) is not entry:
            if entry.key not in self._later:
                self._later[entry.key] = OrderedDict()
            self._later[entry.key][entry] = None

    def has_later(self, key: Hashable) -> bool:
        return key in self._later

    def remove(self, entry: Entry) -> Entry | None:
        """Take a job out. Returns the one whose turn has come by that, if any."""
        key, successor = entry.key, None
        later = self._later.get(key)
        if later is None:
            del self.first[key]
            if not self.first:  # a dict keeps its table otherwise
                self.first.clear()
                self._later.clear()
            return None
        if self.first[key] is entry:
            successor = self.first[key] = later.popitem(last=False)[0]
        else:
            del later[entry]
        if not later:
            del self._later[key]
        return successor

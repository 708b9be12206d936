"""Finds jobs that wait for each other in a ring, and has one of the waits raise."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from operator import attrgetter
from typing import Any, Final, NamedTuple, TypeAlias

from asyncpool._base.blockers import holding_up, raise_in
from asyncpool._base.waiting import Deadlock
from asyncpool._core.attempts import Attempts
from asyncpool._core.clock import Clock
from asyncpool._core.record import JobRecord
from asyncpool._core.timer import Timer

# A search is followed by a rest of this much for each wait that it saw, which bounds their cost.
REST_PER_WAIT: Final = 5e-5
LOOK_AGAIN: Final = 1.0  # at a ring that has a way out, since it may lose that


def waits_for_itself(awaited: str, kind: type[RuntimeError] = RuntimeError) -> RuntimeError:
    return kind(f"a job cannot await {awaited}: it would wait for its own end")


class Waiter(NamedTuple):
    future: asyncio.Future[Any]  # the task that waits, or the future that was handed out
    alternatives: Collection[JobRecord] = ()  # jobs whose end could end the wait as well


def current_waiter(alternatives: Collection[JobRecord] = ()) -> Waiter | None:
    task = asyncio.current_task()
    return None if task is None else Waiter(task, alternatives)


class Wait(NamedTuple):
    number: int  # later waits have higher ones
    parent: JobRecord
    awaited: JobRecord
    waiter: Waiter


Graph: TypeAlias = dict[JobRecord, list[Wait]]


class Cycles:
    def __init__(self, clock: Clock, attempts: Attempts) -> None:
        self._clock = clock
        self._attempts = attempts
        self._waits: dict[JobRecord, dict[int, Wait]] = {}  # by parent and number
        self._count = 0
        self._suspects: dict[JobRecord, None] = {}
        self._rest_ends = 0.0
        self._timer = Timer(self._search)

    def add(self, parent: JobRecord, awaited: JobRecord, waiter: Waiter) -> Wait:
        self._count += 1
        wait = Wait(self._count, parent, awaited, waiter)
        self._waits.setdefault(parent, {})[wait.number] = wait
        if awaited in self._waits:
            self._suspects[awaited] = None
            self._timer.ring_by(self._clock.loop, max(self._clock.now(), self._rest_ends))
        return wait

    def discard(self, wait: Wait) -> None:
        waits = self._waits[wait.parent]
        del waits[wait.number]
        if not waits:
            del self._waits[wait.parent]
            self._suspects.pop(wait.parent, None)

    def _search(self) -> None:
        graph = _reachable(self._suspects, self._waits_of)
        suspects = stuck = _leading_to_rings(graph)
        work, before = _size(graph), -1
        while _size(stuck) != before:  # a way out for one job can be one for those that await it
            before = _size(stuck)
            work += 10 * before
            stuck = _leading_to_rings({job: self._holding_up(job, stuck[job]) for job in stuck})
        for wait in _closing_rings(stuck):
            raise_in(wait.waiter.future, _error_for(wait))
        self._suspects = dict.fromkeys(suspects)
        self._rest_ends = self._clock.now() + work * REST_PER_WAIT
        if suspects:
            self._timer.ring_by(self._clock.loop, self._rest_ends + LOOK_AGAIN)

    def _waits_of(self, job: JobRecord) -> list[Wait]:
        return list(self._waits[job].values()) if job in self._waits else []

    def _holding_up(self, job: JobRecord, waits: list[Wait]) -> list[Wait]:
        """Those that the job's own task cannot get past. It can, one that a stray task is in."""
        task = self._attempts.tasks.get(job)
        sure = [w for w in waits if all(other in self._waits for other in w.waiter.alternatives)]
        endless = Counter(wait.waiter.future for wait in sure)
        found = set() if task is None else set(holding_up(task, endless))
        return [wait for wait in sure if wait.waiter.future in found]


def _size(graph: Graph) -> int:
    return sum(map(len, graph.values()))


def _reachable(roots: Iterable[JobRecord], waits_of: Callable[[JobRecord], list[Wait]]) -> Graph:
    graph: Graph = {}
    frontier = list(roots)
    while frontier:
        job = frontier.pop()
        if job not in graph:
            graph[job] = waits_of(job)
            frontier += [wait.awaited for wait in graph[job]]
    return graph


def _leading_to_rings(graph: Graph) -> Graph:
    """What is left when jobs that wait for nothing are taken away, again and again."""
    left = {job: len(waits) for job, waits in graph.items()}
    parents: dict[JobRecord, list[JobRecord]] = {job: [] for job in graph}
    for job, waits in graph.items():
        for wait in waits:
            parents[wait.awaited].append(job)
    dead = [job for job in graph if not left[job]]
    while dead:
        for parent in parents[dead.pop()]:
            left[parent] -= 1
            if not left[parent]:
                dead.append(parent)
    return {job: [w for w in graph[job] if left[w.awaited]] for job in graph if left[job]}


def _closing_rings(graph: Graph) -> Iterator[Wait]:
    """Waits without which there is no ring. For a lone ring, that is its newest."""
    seen: set[JobRecord] = set()
    waits = [wait for of_job in graph.values() for wait in of_job]
    for newest in sorted(waits, key=attrgetter("number"), reverse=True):
        if newest.awaited in seen:
            continue
        seen.add(newest.awaited)
        path = {newest.awaited: iter(graph[newest.awaited])}  # of a depth-first walk
        while path:
            wait = next(path[next(reversed(path))], None)
            if wait is None:
                path.popitem()
            elif wait.awaited in path:
                yield wait
            elif wait.awaited not in seen:
                seen.add(wait.awaited)
                path[wait.awaited] = iter(graph[wait.awaited])


def _error_for(wait: Wait) -> RuntimeError:
    if wait.awaited is wait.parent:
        return waits_for_itself("itself, nor its pool's join() or close()", Deadlock)
    return waits_for_itself(f"{wait.awaited.spec.name!r}, which in turn waits for it", Deadlock)

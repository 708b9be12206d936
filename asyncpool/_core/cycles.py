"""Finds jobs that wait for each other in a ring, and has one of their waits raise."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, NamedTuple, TypeAlias

from asyncpool._base.blockers import blockers_of, interrupt
from asyncpool._base.waiting import Deadlock
from asyncpool._core.attempts import Attempts
from asyncpool._core.clock import Clock
from asyncpool._core.record import JobRecord
from asyncpool._core.timer import Timer

# A search is followed by a rest of this much for each job that it saw, which bounds their cost.
REST_PER_JOB: Final = 2e-4
LOOK_AGAIN: Final = 1.0  # at a ring that holds up no job's own task, since it may come to


def waits_for_itself(awaited: str) -> Deadlock:
    return Deadlock(f"a job cannot await {awaited}: it would wait for its own end")


class Wait(NamedTuple):
    number: int  # later waits have higher ones
    parent: JobRecord
    awaited: JobRecord
    waiter: asyncio.Future[Any]  # the task that waits, or the future that was handed out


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

    def add(self, parent: JobRecord, awaited: JobRecord, waiter: asyncio.Future[Any]) -> Wait:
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
        knot = _without_dead_ends(graph)
        rings = list(_rings(_without_dead_ends({job: self._binding(knot[job]) for job in knot})))
        for ring in rings:
            newest = max(range(len(ring)), key=lambda index: ring[index].number)
            interrupt(ring[newest].waiter, _error_for(ring[newest:] + ring[:newest]))
        now = self._clock.now()
        self._suspects = dict.fromkeys(knot)
        self._rest_ends = now + len(graph) * REST_PER_JOB
        if knot:
            self._timer.ring_by(self._clock.loop, self._rest_ends + (0 if rings else LOOK_AGAIN))

    def _waits_of(self, job: JobRecord) -> list[Wait]:
        return list(self._waits[job].values()) if job in self._waits else []

    def _binding(self, waits: list[Wait]) -> list[Wait]:
        """Those of one job's waits that hold up its own task, as one in a stray task does not."""
        task = self._attempts.tasks.get(waits[0].parent)
        blockers = set() if task is None else blockers_of(task)
        return [wait for wait in waits if wait.waiter in blockers]


def _reachable(roots: Iterable[JobRecord], waits_of: Callable[[JobRecord], list[Wait]]) -> Graph:
    graph: Graph = {}
    frontier = list(roots)
    while frontier:
        job = frontier.pop()
        if job not in graph:
            graph[job] = waits_of(job)
            frontier += [wait.awaited for wait in graph[job]]
    return graph


def _without_dead_ends(graph: Graph) -> Graph:
    """The jobs and waits that lead to a ring."""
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


def _rings(knot: Graph) -> Iterator[list[Wait]]:
    """At least one, if there is any. No two share a job."""
    seen: set[JobRecord] = set()
    for job in knot:
        path: list[Wait] = []
        while job not in seen:
            seen.add(job)
            path.append(knot[job][-1])
            job = path[-1].awaited
        for index, wait in enumerate(path):
            if wait.parent is job:
                yield path[index:]


def _error_for(ring: list[Wait]) -> Deadlock:
    if len(ring) == 1:
        return waits_for_itself("itself, nor its pool's join() or close()")
    names = [repr(wait.awaited.spec.name) for wait in ring[:-1][:5]]
    return waits_for_itself(f"{', which awaits '.join(names)}, which in turn waits for it")

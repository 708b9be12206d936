"""Describes a pool to a person. It only reads, so any thread may call it."""

from asyncio import current_task
from collections import Counter
from heapq import nsmallest
from textwrap import indent
from typing import Final

from asyncpool._base.stacks import stack_of
from asyncpool._core.attempts import Attempts
from asyncpool._core.clock import Clock
from asyncpool._core.lingering import Lingering
from asyncpool._core.record import JobRecord
from asyncpool._scheduling.phases import CANCELLING, PREEMPTED, RUNNING, SUCCEEDED, TIMED_OUT
from asyncpool._scheduling.reasons import waits_for
from asyncpool._scheduling.scheduler import Scheduler

MOST_SHOWN: Final = 10
_INTERRUPTED: Final = {PREEMPTED: "preempted", TIMED_OUT: "timed out", CANCELLING: "cancelled"}


class Dump:
    def __init__(
        self,
        name: str,
        clock: Clock,
        scheduler: Scheduler,
        attempts: Attempts,
        lingering: Lingering,
    ) -> None:
        self._name = name
        self._clock = clock
        self._scheduler = scheduler
        self._attempts = attempts
        self._lingering = lingering

    def stack(self, job: JobRecord) -> str:
        task = self._attempts.tasks.get(job)
        if task is None and job in self._attempts.tasks:  # an eager task takes its first step
            task = current_task(self._clock.loop)
        if task is not None and not task.done():
            return stack_of(task)
        return "\n".join(thread.stack() for thread in self._lingering.threads.get(job, [])[:1])

    def text(self) -> str:
        scheduler, now = self._scheduler, self._clock.now_from_any_thread()
        with_worker = self._attempts.tasks.copy().keys() | self._lingering.threads.copy().keys()
        running = [job for job in with_worker if job.phase >= RUNNING]
        waiting = Counter(
            (waits_for(scheduler, job, now), job.spec.lane) for job in scheduler.waiting()
        )
        lines = [
            f"Pool {self._name!r}: {len(running):,} running on {scheduler.capacity.workers:,} "
            f"workers, {waiting.total():,} waiting"
        ]
        for (reason, lane), count in waiting.most_common():
            where = f" in lane {scheduler.lanes[lane].name!r}" if len(scheduler.lanes) > 1 else ""
            lines.append(f"  {count:,} waiting for {reason}{where}")
        oldest = nsmallest(MOST_SHOWN, running, key=lambda j: (self._attempts.began(j), j.sequence))
        for job in oldest:
            lines += ["", self._headline(job, now), indent(self.stack(job), "  ")]
        if len(running) > len(oldest):
            lines += ["", f"... and {len(running) - len(oldest):,} more running"]
        return "\n".join(lines)

    def _headline(self, job: JobRecord, now: float) -> str:
        facts = [f"running for {max(0, now - self._attempts.began(job)):.1f} s"]
        facts += [f"lane {job.spec.lane_name!r}", f"attempt {job.attempts}"]
        if (phase := job.phase) >= SUCCEEDED:
            facts.append("ended, but its thread has not")
        elif phase in _INTERRUPTED:
            facts.append(f"{_INTERRUPTED[phase]}, and cleaning up")
        return f"Job {job.spec.name!r}: {', '.join(facts)}"

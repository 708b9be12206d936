"""The one way in: accepts, blocks, refuses or drops the jobs that are submitted."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, Final, Literal, TypeAlias

from asyncpool._base.errors import JobDropped, PoolClosed, QueueFull
from asyncpool._base.log import raise_
from asyncpool._core.blocked import BlockedSubmit, SubmitGate, after_yielding
from asyncpool._core.callers import BATCH_CALLERS
from asyncpool._core.job import Job, handle_of, record_of
from asyncpool._core.record import CURRENT, JobRecord
from asyncpool._scheduling.entry import DROPPED, NEW, Entry

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore

# Follow the lane's `overflow`; follow it but refuse where it would wait; wait whatever it says.
WhenFull: TypeAlias = Literal["obey", "nowait", "wait"]
# The job's handle, or what its submitter must await to get that.
Submitted: TypeAlias = Job[Any] | Awaitable[Job[Any]]

# A producer yields to the loop after this many submissions, or this many seconds of them.
# With the one that yields, that makes a dispatcher's batch: more would pile up in the queue.
BURST: Final = 255
BURST_SECONDS: Final = 0.02

_new_handle: Final[Callable[[JobRecord], Job[Any]]] = Job
_current: Final = CURRENT.get
_batch_callers: Final = BATCH_CALLERS.get


class Admission:
    """Decides whether a submitted job is accepted, and makes its handle."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._clock = core.clock
        self._scheduler = core.scheduler
        self._status = core.status
        self._burst = 0  # submissions since the dispatcher's last round
        self._burst_ends = 0.0

    def submit(self, job: JobRecord, when_full: WhenFull, gate: SubmitGate | None) -> Submitted:
        """Accept a job, after a yield to the loop if the submitter has been hogging it."""
        self._burst += 1
        if self._burst == 1:
            self._burst_ends = job.submitted_at + BURST_SECONDS
        elif self._burst > BURST or job.submitted_at > self._burst_ends:
            self._scheduler.wake()  # the dispatcher's next round ends the burst
            if self._scheduler.lanes[job.spec.lane].key_order is not None:
                return self._accept_early(job, when_full, gate)
            return after_yielding(partial(self._accept_late, job, when_full, gate))
        return self._accept(job, when_full, gate)

    def submit_nowait(self, job: JobRecord) -> Job[Any]:
        handle = self._accept(job, "nowait", None)
        assert isinstance(handle, Job)
        return handle

    def end_burst(self) -> None:
        self._burst = 0

    def _accept(self, job: JobRecord, when_full: WhenFull, gate: SubmitGate | None) -> Submitted:
        """Queue a job, and give its handle: another job's, if it duplicates that by `unique`."""
        scheduler, now = self._scheduler, self._clock.latest
        is_outside = _current() is None and _batch_callers() is None
        parent = None if is_outside else self._core.nesting.submitter()
        if self._status.closing and (parent is None or not self._status.draining):
            raise PoolClosed("the pool is closed, and takes no more jobs")
        if job.spec.unique is not None:
            existing = self._core.shared.duplicated_by(job)
            if existing is not None:
                return self._share(existing, job, parent, when_full, gate)

        overflow = None if scheduler.has_room(job, parent, now) else self._overflow(job, when_full)
        handle = job.handle = _new_handle(job)
        if job.spec.unique is not None:
            self._core.shared.add(job)
        if parent is not None:
            self._core.nesting.note_child(job)
        if overflow is None:
            scheduler.add(job, now)
        elif overflow == "wait":
            scheduler.block(job, now)
            return self._wait_for_room(job, parent, gate)
        else:
            self._add_and_drop_lowest(job, now)
        return handle

    def _accept_late(
        self, job: JobRecord, when_full: WhenFull, gate: SubmitGate | None
    ) -> Submitted:
        self._clock.now()
        if gate is not None:
            gate.check_open()
        return self._accept(job, when_full, gate)

    def _accept_early(
        self, job: JobRecord, when_full: WhenFull, gate: SubmitGate | None
    ) -> Submitted:
        """Yield only afterwards, or a later submission of its key could overtake it."""
        try:
            submitted = self._accept(job, when_full, gate)
        except QueueFull as error:
            return after_yielding(partial(raise_, error))
        if isinstance(submitted, Job):
            return self._core.blocked.for_one_step(submitted, gate)
        return submitted

    def _overflow(self, job: JobRecord, when_full: WhenFull) -> str:
        """The policy for a job that has no room, unless that is to refuse it."""
        lane = self._scheduler.lanes[job.spec.lane]
        policy = "wait" if when_full == "wait" else lane.bound.overflow
        if policy == "reject" or (policy == "wait" and when_full == "nowait"):
            self._core.meters[lane.index].rejected += 1
            bound = "queue_size" if lane.bound.full_key(job) is None else "key_queue_size"
            raise QueueFull(f"lane {lane.name!r} has reached its {bound}")
        return policy

    def _wait_for_room(
        self, job: JobRecord, parent: JobRecord | None, gate: SubmitGate | None
    ) -> Submitted:
        submit = self._core.blocked.add(job, parent, gate)
        if not self._scheduler.dispatcher_awake:
            self.end_burst()  # no round will, and the submitter is about to yield anyway
        return submit

    def _add_and_drop_lowest(self, job: JobRecord, now: float) -> None:
        lowest = self._scheduler.add_and_find_lowest(job, now)
        if isinstance(lowest, JobRecord):
            error = JobDropped(f"job {lowest.spec.name!r} ranked lowest in a full queue")
            self._core.settler.fail(lowest, DROPPED, error, now)

    def _share(
        self,
        existing: JobRecord,
        job: JobRecord,
        parent: JobRecord | None,
        when_full: WhenFull,
        gate: SubmitGate | None,
    ) -> Submitted:
        scheduler = self._scheduler
        lane, is_blocked = scheduler.lanes[existing.spec.lane], scheduler.is_blocked(existing)
        if is_blocked:
            if when_full == "nowait" and lane.bound.overflow == "drop_lowest":
                raise QueueFull(f"lane {lane.name!r} has reached its queue_size")
            self._overflow(existing, when_full)
        self._core.shared.join(existing)
        if job.spec.keepers is not None and job.fn == existing.fn:
            existing.spec.keepers = (existing.spec.keepers or []) + job.spec.keepers
        if job.rank < existing.rank:
            scheduler.reprioritise(existing, -job.rank, self._clock.latest)
        return self._wait_for_room(existing, parent, gate) if is_blocked else handle_of(existing)


_BlockedSubmit: Final = BlockedSubmit


class BlockedSubmitters:
    """Holds the submitters that wait for room. The scheduler decides their order."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._by_job: dict[JobRecord, dict[BlockedSubmit, None]] = {}
        self._clock = core.clock
        self._scheduler = core.scheduler
        self._status = core.status

    def add(
        self,
        job: JobRecord,
        parent: JobRecord | None,
        gate: SubmitGate | None,
    ) -> BlockedSubmit:
        """Add a submitter of this job, and return what it must await."""
        submit = _BlockedSubmit(loop=self._clock.loop)
        submit.job = job
        submit.parking = None if parent is None else self._core.nesting.park_for_room(job, parent)
        submit.gate = gate
        peers = submit.peers = self._by_job.setdefault(job, {})
        peers[submit] = None
        if gate is not None:
            gate.waiting.add(submit)
        return submit

    def for_one_step(self, handle: Job[Any], gate: SubmitGate | None) -> BlockedSubmit:
        """What the submitter of an accepted job awaits, only to give the loop a turn."""
        submit = _BlockedSubmit(loop=self._clock.loop)
        submit.job, submit.parking, submit.gate = record_of(handle), None, gate
        submit.peers = {}
        if gate is not None:
            gate.waiting.add(submit)
        self._clock.loop.call_soon(submit.let_in, handle)
        return submit

    def withdraw(self, job: JobRecord) -> None:
        """Remove a submission that was never accepted, as if it had not been made."""
        self._scheduler.remove(job, NEW, self._clock.now())
        job.handle = None
        if job.spec.unique is not None:
            self._core.shared.forget(job)
        for submit in list(self._by_job.pop(job)):
            submit.refuse(PoolClosed("the pool closed while this job waited for room"))
        self._status.changed.notify()

    def refuse_all(self, spare_nested: bool) -> None:
        for job in list(self._by_job):
            if not (spare_nested and self._core.nesting.is_blocking_a_job(job)):
                self.withdraw(job)

    def forget_all(self) -> None:
        """Withdraw every submission without waking its submitter, whose loop has closed."""
        for peers in self._by_job.values():
            peers.clear()
        self.refuse_all(spare_nested=False)

    def let_in(self, job: Entry) -> None:
        assert isinstance(job, JobRecord)
        peers = self._by_job.pop(job)
        for submit in peers:
            if submit.parking is not None or submit.gate is not None:
                submit.stop_waiting()
            submit.set_result(job.handle)
        peers.clear()


class _Callers:
    def __init__(self) -> None:
        self.count = 1
        self.held = 0  # those that will leave by themselves: a `run`, a group or a map


class SharedJobs:
    """Counts the callers that share a job through `unique`."""

    def __init__(self) -> None:
        self._by_id: dict[Hashable, JobRecord] = {}
        self._callers: dict[JobRecord, _Callers] = {}

    def duplicated_by(self, job: JobRecord) -> JobRecord | None:
        return self._by_id.get(job.spec.unique)

    def add(self, job: JobRecord) -> None:
        self._by_id[job.spec.unique] = job
        self._callers[job] = _Callers()

    def join(self, job: JobRecord) -> None:
        self._callers[job].count += 1

    def count_share(self, job: JobRecord, change: int) -> None:
        """Count a share that `job.cancel()` must not use up, as taken (+1) or dropped (-1)."""
        if (callers := self._callers.get(job)) is not None:
            callers.held += change

    def callers_of(self, job: JobRecord) -> int:
        return self._callers[job].count if job in self._callers else 1

    def drop_caller(self, job: JobRecord) -> bool:
        """Count one caller out. Returns whether that was the last."""
        callers = self._callers.get(job)
        if callers is None or callers.count == 1:
            return True
        callers.count = max(callers.count - 1, callers.held)
        return False

    def close_to_newcomers(self, job: JobRecord) -> None:
        if self._by_id.get(job.spec.unique) is job:
            del self._by_id[job.spec.unique]

    def forget(self, job: JobRecord) -> None:
        self.close_to_newcomers(job)
        del self._callers[job]
        if not self._callers:  # a dict keeps its table otherwise
            self._callers.clear()
            self._by_id.clear()

"""The submitters that wait for room. The scheduler decides their order."""

from collections.abc import Callable
from typing import Final

from asyncpool._base.errors import PoolClosed
from asyncpool._core.blocked import BlockedSubmit, Door
from asyncpool._core.clock import Clock
from asyncpool._core.nesting import Nesting
from asyncpool._core.record import JobRecord
from asyncpool._core.sharing import SharedJobs
from asyncpool._core.status import PoolStatus
from asyncpool._scheduling.entry import Entry
from asyncpool._scheduling.phases import NEW
from asyncpool._scheduling.scheduler import Scheduler

_BlockedSubmit: Final = BlockedSubmit


class BlockedSubmitters:
    def __init__(
        self,
        clock: Clock,
        scheduler: Scheduler,
        status: PoolStatus,
        shared: SharedJobs,
        nesting: Nesting,
    ) -> None:
        self._by_job: dict[JobRecord, dict[BlockedSubmit, None]] = {}
        self._clock = clock
        self._scheduler = scheduler
        self._status = status
        self._shared = shared
        self._nesting = nesting
        scheduler.on_admit = self._let_in

    def add(
        self,
        job: JobRecord,
        parent: JobRecord | None,
        door: Door | None,
        leave: Callable[[JobRecord], object],
    ) -> BlockedSubmit:
        """Returns what the submitter awaits. If that gives up, `leave(job)` is called."""
        submit = _BlockedSubmit(loop=self._clock.loop)
        submit.job = job
        submit.parking = None if parent is None else self._nesting.park_for_room(job, parent)
        submit.door = door
        submit.leave = leave
        peers = submit.peers = self._by_job.setdefault(job, {})
        peers[submit] = None
        if door is not None:
            door.waiting.add(submit)
        return submit

    def withdraw(self, job: JobRecord) -> None:
        """Remove a submission that was never accepted, as if it had not been made."""
        self._scheduler.remove(job, NEW, self._clock.now())
        job.handle = None
        if job.spec.unique is not None:
            self._shared.forget(job)
        for submit in list(self._by_job.pop(job)):
            submit.refuse(PoolClosed("the pool closed while this job waited for room"))
        self._status.changed.notify()

    def refuse_all(self, spare_nested: bool) -> None:
        for job in list(self._by_job):
            if not (spare_nested and self._nesting.is_blocking_a_job(job)):
                self.withdraw(job)

    def _let_in(self, job: Entry) -> None:
        assert isinstance(job, JobRecord)
        peers = self._by_job.pop(job)
        for submit in peers:
            if submit.parking is not None or submit.door is not None:
                submit.stop_waiting()
            submit.set_result(job.handle)
        peers.clear()

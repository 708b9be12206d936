"""Everything that one pool consists of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from asyncpool._base.settings import Lane, Rates, ignores_cost, rate_list
from asyncpool._base.waiting import Notifier
from asyncpool._core.admission import Admission, BlockedSubmitters, SharedJobs
from asyncpool._core.attempts import Attempts
from asyncpool._core.breaker import BreakerControl
from asyncpool._core.cancelling import Canceller
from asyncpool._core.checkpoints import Checkpoints
from asyncpool._core.cleanup import OrphanThreads, StuckJobs
from asyncpool._core.clock import Clock
from asyncpool._core.control import DoneCallbacks, JobControl
from asyncpool._core.dispatcher import Dispatcher, DispatcherTask, FreeWorkerWatch
from asyncpool._core.factory import LaneSpecs
from asyncpool._core.hooks import Hooks
from asyncpool._core.inspection import Inspector
from asyncpool._core.limits import LimitControl
from asyncpool._core.lowlevel import Borrowers, IdleThreads
from asyncpool._core.meter import Meter
from asyncpool._core.nesting import Nesting
from asyncpool._core.settling import Settler, Watchers
from asyncpool._core.shutdown import GracePeriod, Shutdown, SignalRecovery
from asyncpool._core.unread import UnreadErrors
from asyncpool._core.worker import Workers
from asyncpool._scheduling.entry import Entry
from asyncpool._scheduling.scheduler import Scheduler


class PoolStatus:
    """How far a pool has got in closing."""

    def __init__(self) -> None:
        self.closing = False  # outside work is refused
        self.draining = True  # False once waiting jobs are to be cancelled, not run
        self.is_over = False  # nothing runs or ever will, whatever any count says
        self.is_final = False  # it was not merely its loop that ended, so it will not reopen
        self.changed = Notifier()  # the pool may have fallen idle, or finished closing
        self.leaving: set[Notifier] = set()  # of the blocks that wait for their jobs' end

    def begin_closing(self) -> None:
        self.closing = self.is_final = True

    def stop_draining(self) -> None:
        self.closing, self.draining = True, False

    def reopen(self) -> None:
        self.closing, self.draining, self.is_over = False, True, False

    def declare_over(self) -> None:
        self.is_over = True
        for notifier in [self.changed, *self.leaving]:
            notifier.notify()


class PoolCore:
    """Holds the parts of one pool, which reach each other through it."""

    def __init__(
        self,
        name: str,
        workers: int,
        lanes: Mapping[str, Lane],
        rate: Rates,
        grace: float | None,
        cleanup: float | None,
        on_done: Callable[[Any], object] | None,
    ) -> None:
        self.name = name
        self.cleanup_seconds = cleanup
        self.ignores_cost = ignores_cost(rate, lanes)
        self.has_limited = False  # whether `limit` has decorated a function for it
        self.status = PoolStatus()
        self.clock = Clock(self)
        rates = rate_list("rate", rate)
        self.scheduler = Scheduler(workers, lanes, rates, self._wake, self._let_in)

        # Coming in
        self.specs = {lane.name: LaneSpecs(self, lane) for lane in self.scheduler.lanes}
        self.admission = Admission(self)
        self.blocked = BlockedSubmitters(self)
        self.shared = SharedJobs()

        # Running
        self.dispatcher = Dispatcher(self)
        self.dispatcher_task = DispatcherTask(self)
        self.attempts = Attempts(self)
        self.workers = Workers(self.attempts)
        self.free_workers = FreeWorkerWatch(self.scheduler.capacity)
        self.nesting = Nesting(self)
        self.checkpoints = Checkpoints(self)
        self.borrowers = Borrowers(self)
        self.idle_threads = IdleThreads(self)

        # Ending
        self.settler = Settler(self, on_done)
        self.watchers = Watchers()
        self.callbacks = DoneCallbacks(self)
        self.canceller = Canceller(self)
        self.stuck = StuckJobs(self)
        self.orphans = OrphanThreads(self)
        self.grace = GracePeriod(self.clock, grace)
        self.shutdown = Shutdown(self)
        self.recovery = SignalRecovery(self)

        # Steering and watching
        self.control = JobControl(self)
        self.limits = LimitControl(self)
        self.breakers = BreakerControl(self)
        self.hooks = Hooks(self)
        self.meters = [Meter(name, each, lane.target) for each, lane in lanes.items()]
        self.unread = UnreadErrors(self)
        self.inspector = Inspector(self)

    def _wake(self) -> None:
        self.dispatcher_task.wake()

    def _let_in(self, job: Entry) -> None:
        self.blocked.let_in(job)

"""The transitions: the only code that changes a job's phase, or the counts that go with it."""

from collections.abc import Callable, Hashable, Mapping

from asyncpool._base.numbers import Number
from asyncpool._base.settings import Lane, Rate, rate_list
from asyncpool._scheduling.breaker import Breakers, Circuit
from asyncpool._scheduling.entry import (
    CANCELLED,
    DELAYED,
    NOT_YET,
    PREEMPTED,
    READY,
    RUNNING,
    SUSPENDED,
    Deadline,
    Entry,
)
from asyncpool._scheduling.keys import Key
from asyncpool._scheduling.lane import LaneState
from asyncpool._scheduling.limits import Capacity, Throttle
from asyncpool._scheduling.nesting import NestingRule
from asyncpool._scheduling.preemption import Preemption
from asyncpool._scheduling.queue_bound import fits_once_started, lowest_to_drop
from asyncpool._scheduling.timers import Timed, TimeoutClocks, TimerHeap


class Scheduler:
    """Queues, starts and removes jobs.

    A transition that could let a job start, or that sets a timer, calls `on_wake`. `on_admit` is
    told when a blocked submission is accepted.
    """

    def __init__(
        self,
        workers: int,
        lanes: Mapping[str, Lane],
        rates: tuple[Rate, ...],
        on_wake: Callable[[], None],
        on_admit: Callable[[Entry], None],
    ) -> None:
        self.timers = TimerHeap()
        self.lanes = [LaneState(i, n, lanes[n], self.timers) for i, n in enumerate(lanes)]
        self.capacity = Capacity(workers, self.lanes, rates, self.timers)
        self.nesting = NestingRule(self.capacity)
        self.preemption = Preemption(self.capacity)
        self.breakers = Breakers(self.lanes, self.timers)
        self.unfinished = 0  # blocked submissions too
        self.dispatcher_awake = False  # a round is coming, so `wake` has nothing to do
        self._on_wake = on_wake
        self._on_admit = on_admit  # a blocked submission is accepted
        self._timeouts = TimeoutClocks(self.timers)
        self._deadlines: dict[Entry, Deadline] = {}
        self._sequence = 0

    def wake(self) -> None:
        if not self.dispatcher_awake:
            self.dispatcher_awake = True
            self._on_wake()

    def expect_wake(self) -> None:
        """Note that the dispatcher has seen everything so far."""
        self.dispatcher_awake = False

    # Coming in

    def has_room(self, entry: Entry, parent: Entry | None, now: float) -> bool:
        lane = self.lanes[entry.spec.lane]
        bound = lane.bound
        if bound.blocked:
            self.admit_blocked(lane)  # a newcomer must not take their places
        return (
            (bound.waiting < bound.size and (entry.key is None or bound.full_key(entry) is None))
            or fits_once_started(self.capacity, lane, entry, now)
            or (parent is not None and parent in self.breakers.families)  # only it can make room
            or (parent is not None and self.nesting.may_overfill(parent, entry))
        )

    def add(self, entry: Entry, now: float, blocked: bool = False) -> None:
        """Queue a job, whether there is room or not. Unless it is `blocked`, that accepts it."""
        spec = entry.spec
        lane = self.lanes[spec.lane]
        self.unfinished += 1
        self._sequence = entry.sequence = self._sequence + 1
        entry.phase = READY
        if entry.key is not None:
            key = lane.keys.named(entry.key)
            key.members += 1
            if lane.key_order is not None:
                lane.key_order.add(entry)
        if spec.deadline is not None:
            deadline = self._deadlines[entry] = Deadline(entry)
            self.timers.set(deadline, entry.ends_by())
        if spec.delay:
            self._delay(entry, entry.submitted_at + spec.delay)
        else:
            is_plain = entry.key is None and lane.aging is None and not lane.open
            if not (is_plain and lane.ready.append(entry)):
                lane.enqueue(entry, now)
            if spec.expires is not None:
                self.timers.set(entry, entry.submitted_at + spec.expires)
        if not blocked:
            lane.bound.enter(entry, is_new=True)
            if not self.dispatcher_awake:
                self.wake()

    def add_and_find_lowest(self, entry: Entry, now: float) -> Entry | None:
        """Accept a job into a full queue. Returns the job that should be dropped for it."""
        lane = self.lanes[entry.spec.lane]
        full_key = lane.bound.full_key(entry)
        self.add(entry, now)
        return lowest_to_drop(self.capacity, lane, full_key, now)

    def block(self, entry: Entry, now: float) -> None:
        """Queue a job whose submitter waits. It is accepted once it has room, or starts."""
        self.add(entry, now, blocked=True)
        lane = self.lanes[entry.spec.lane]
        lane.bound.block(entry)
        # Otherwise nothing can happen until some other job ends.
        has_timer = entry.timer is not None or entry.spec.deadline is not None or bool(lane.open)
        if not self.capacity.is_full() or has_timer or self.preemption.candidates:
            self.wake()

    def note_from_job(self, blocked: Entry) -> None:
        """Note that a running job waits for this submission to be accepted."""
        self.lanes[blocked.spec.lane].bound.note_from_job(blocked)
        self.wake()

    def is_blocked(self, entry: Entry) -> bool:
        return entry in self.lanes[entry.spec.lane].bound.blocked

    def admit(self, entry: Entry) -> None:
        """Accept a blocked submission."""
        bound = self.lanes[entry.spec.lane].bound
        bound.enter(entry, is_new=True)
        bound.unblock(entry)
        self._on_admit(entry)

    def admit_blocked(self, lane: LaneState) -> None:
        entry = lane.bound.next_to_admit()
        while entry is not None:
            self.admit(entry)
            entry = lane.bound.next_to_admit()

    # Running

    def next_job(self, now: float) -> Entry | None:
        capacity = self.capacity
        awaited = self.nesting.awaited_to_start(now) if capacity.parked else None
        return capacity.next_job(awaited, now)

    def start_batch(self, most: int, now: float) -> list[Entry]:
        """Give workers to the jobs that should have them. No user code may run until all began."""
        capacity = self.capacity
        started: list[Entry] = []
        while most > 0:
            first = self.next_job(now)
            if first is None:
                break
            lane = self.lanes[first.spec.lane]
            in_a_row = 1  # whenever one start can change which job comes next, or whether it may
            if len(self.lanes) > 1:
                capacity.count_turn(lane)
            elif not (capacity.restricts or lane.restricts or capacity.parked or lane.bound.drops):
                free = capacity.free_for(lane)
                in_a_row = free if free < most else most
            if first.key is not None or capacity.restricts or lane.restricts:
                self._charge(lane, first, now)
            run = lane.dequeue_run(first, in_a_row)
            self._occupy(lane, run, now)
            started += run
            most -= len(run)
        return started

    def suspend(self, entry: Entry, now: float) -> None:
        """Queue a job that is at a checkpoint. It keeps its key's place."""
        lane = self.lanes[entry.spec.lane]
        self._timeouts.stop(entry, SUSPENDED, now)
        self.preemption.discard(lane, entry)
        self.capacity.count_running(lane, -1)
        self.nesting.set_parked(entry, False, now)
        lane.earmarked += 1
        entry.phase = SUSPENDED
        lane.ready_at[entry] = now
        lane.bound.enter(entry, is_new=False)
        lane.enqueue(entry, now)
        self.wake()

    def resume(self, entry: Entry, now: float) -> None:
        """Give a suspended job a worker, whatever the limits say."""
        lane = self.lanes[entry.spec.lane]
        lane.dequeue(entry)
        self._occupy(lane, [entry], now)
        self.wake()

    def interrupt(self, entry: Entry, phase: int, now: float) -> None:
        """Record why a job's task is being cancelled. It needs a worker for its clean-up."""
        lane = self.lanes[entry.spec.lane]
        if entry.phase == SUSPENDED:
            self.resume(entry, now)
        entry.phase = phase
        if phase == PREEMPTED:
            self._timeouts.keep(entry, now)
        else:
            self._timeouts.forget(entry)
        self.timers.unset(entry)
        if entry.spec.preemptible:
            self.preemption.discard(lane, entry)
        if phase == PREEMPTED:
            self.preemption.expect_worker_from(lane, entry)

    def hold_timeout(self, entry: Entry, reason: object, is_held: bool, now: float) -> None:
        """Stop an attempt's clock, or let it run again."""
        if not is_held:
            self._timeouts.resume(entry, reason, now)
            self.wake()
        elif SUSPENDED <= entry.phase <= RUNNING:
            self._timeouts.stop(entry, reason, now)

    def keep_timeout(self, entry: Entry) -> None:
        """Restore the timeout of a preempted job that cannot give way, and so runs on."""
        self._timeouts.restore(entry)
        self.wake()

    # Going out. An attempt and its job end apart, so that either can come first.

    def orphan_attempt(self, entry: Entry) -> None:
        """Let an attempt's thread keep its worker, though the job is about to end."""
        self.lanes[entry.spec.lane].orphans += 1
        self.nesting.orphans.add(entry)

    def end_orphan(self, entry: Entry, now: float) -> None:
        self.lanes[entry.spec.lane].orphans -= 1
        self.nesting.orphans.remove(entry)
        self.end_attempt(entry, now)

    def end_attempt(self, entry: Entry, now: float) -> None:
        """Free the worker, and all else that an attempt holds."""
        lane = self.lanes[entry.spec.lane]
        self.capacity.count_running(lane, -1)
        if entry.timer is not None:
            self.timers.unset(entry)
        elif entry.spec.timeout is not None:
            self._timeouts.forget(entry)
        if entry.spec.preemptible and self.preemption.end_attempt(lane, entry):
            lane.earmarked += 1
        if self.nesting.in_use:
            self.nesting.end_attempt(entry, now)
        if entry.key is not None:
            key = lane.keys.named(entry.key)
            key.running -= 1
            lane.keys.refresh(key, now)
        if not self.dispatcher_awake:
            self.wake()

    def requeue(self, entry: Entry, wait: float, now: float) -> None:
        """Have another attempt follow the one that ended, in `wait` seconds."""
        lane = self.lanes[entry.spec.lane]
        lane.bound.enter(entry, is_new=False)
        if wait:
            self._delay(entry, now + wait)
        else:
            self._make_ready(lane, entry, now, now)
        self.wake()

    def remove(self, entry: Entry, phase: int, now: float) -> None:
        """Take a job out for good, into its final phase. It must not be suspended."""
        lane = self.lanes[entry.spec.lane]
        if entry.phase < RUNNING:
            self._stop_waiting(lane, entry, now)
        entry.phase = phase
        self.unfinished -= 1
        if entry.spec.deadline is not None:
            self.timers.unset(self._deadlines.pop(entry))
        if lane.ready_at:
            lane.ready_at.pop(entry, None)
        if entry.key is not None:
            key = lane.keys.named(entry.key)
            key.members -= 1
            lane.keys.forget_if_idle(key, now)
            if lane.key_order is not None and (after := lane.key_order.remove(entry)) is not None:
                lane.reorder(after, now)
                self.wake()
        if self.breakers.families:
            self.breakers.forget(entry, now)

    def write_off(self, lost: list[Entry]) -> None:
        """Cancel what is left when a transition was cut short, and no count can be trusted."""
        for entry in lost:
            entry.phase = CANCELLED
        self.unfinished = 0

    # Order and time

    def reprioritise(self, entry: Entry, priority: Number, now: float) -> None:
        lane = self.lanes[entry.spec.lane]
        entry.rank = lane.rank_for(priority)
        if entry.phase < RUNNING:
            lane.bound.rerank(entry)
            lane.reorder(entry, now)
        elif self.preemption.discard(lane, entry):
            self.preemption.add(lane, entry)
        self.wake()

    def set_cost(self, entry: Entry, cost: float, age: float, now: float) -> None:
        """Correct the rates that its latest attempt passed, which ended `age` seconds ago."""
        lane, extra = self.lanes[entry.spec.lane], cost - entry.spec.cost
        entry.spec = entry.spec.named(entry.spec.name)
        entry.spec.cost = cost
        throttles: list[Throttle] = [self.capacity, lane]
        if entry.key is not None:
            throttles.append(lane.keys.named(entry.key))
        for throttle in throttles:
            if entry.started_at != NOT_YET:
                throttle.correct(extra, age, now)
            self._review(throttle, now)
        self.wake()

    def spare(self, entry: Entry) -> None:
        """Exempt this attempt from preemption."""
        if entry.spec.preemptible and SUSPENDED <= entry.phase <= RUNNING:
            self.preemption.spare(self.lanes[entry.spec.lane], entry)

    def count_wait(self, parent: Entry, awaited: Entry | None, change: int, now: float) -> None:
        """Count a job's wait on its own pool as begun (+1) or ended (-1)."""
        self.nesting.count_wait(parent, awaited, change, now)
        self.wake()

    def count_holding(self, entry: Entry, change: int) -> None:
        """Count a resource as taken (+1) or returned (-1) by a job."""
        self.nesting.count_holding(entry, change)

    def fire(self, due: float, target: Timed, now: float) -> Entry | None:
        """Act on a timer. Returns the job, if its time is up or its breaker has given up."""
        if isinstance(target, Entry):
            if target.phase != DELAYED:
                return target
            self._make_ready(self.lanes[target.spec.lane], target, due, now)
        elif isinstance(target, Deadline):
            return target.entry
        elif isinstance(target, Circuit):
            return self.breakers.fire(target, now)
        elif isinstance(target, Throttle):
            target.fire(due, now)
            self._review(target, now)
        return None

    def waiting(self) -> list[Entry]:
        """Every unfinished job that is not running, blocked ones too. Any thread may ask."""
        found = [e for e in self.timers.targets() if isinstance(e, Entry) and e.phase == DELAYED]
        for lane in self.lanes:
            found += lane.queued()
        return found

    # Limits

    def resize(self, workers: int) -> None:
        self.capacity.workers = workers
        self.wake()

    def set_rates(self, throttle: Throttle, rates: tuple[Rate, ...], now: float) -> None:
        """Change the rates of the pool or a lane."""
        throttle.set_rates(rates, now)
        self.timers.unset(throttle)
        self.wake()

    def configure(self, lane: LaneState, settings: Lane, now: float) -> None:
        lane.configure(settings)
        self.capacity.count_reserve()
        for key in lane.keys.configure(settings):
            self._update_key(lane, key, now)
        self.set_rates(lane, rate_list("rate", settings.rate), now)

    def configure_key(
        self,
        lane: LaneState,
        name: Hashable,
        limit: int | None,
        rates: tuple[Rate, ...] | None,
        now: float,
    ) -> None:
        """Give one key its own limit and rates. With None it has the lane's."""
        lane.keys.set_own(name, limit, rates)
        if (key := lane.keys.known.get(name)) is not None:
            self._update_key(lane, key, now)

    def adapt(self, lane: LaneState, overloaded: bool, began: float, now: float) -> None:
        """Teach an adaptive limit how an attempt went."""
        if lane.adaptive is not None:
            lane.limit = lane.adaptive.learn(overloaded, began, now)
            self.wake()

    def pause(
        self, lane: LaneState | None, key: Hashable, until: float, survives_close: bool, now: float
    ) -> None:
        """Pause a key, a lane or, with neither, the pool."""
        for throttle in self._throttles(lane, key):
            throttle.pause(until, survives_close)
            self._review(throttle, now)
        self.wake()

    def unpause(self, lane: LaneState | None, key: Hashable, now: float) -> None:
        for throttle in self._throttles(lane, key):
            throttle.resume()
            self._review(throttle, now)
        self.wake()

    def lift_pauses(self, now: float) -> None:
        throttles: list[Throttle] = [self.capacity, *self.lanes]
        for lane in self.lanes:
            throttles += [key for key in lane.keys.known.values() if key.is_paused(now)]
        for throttle in throttles:
            throttle.lift()
            self._review(throttle, now)
        self.wake()

    def forget_keys(self) -> None:
        for lane in self.lanes:
            lane.keys.forget_all()
            for circuit in lane.circuits.values():
                self.timers.unset(circuit)
            lane.circuits.clear()
            lane.open.clear()

    # The steps that transitions share

    def _delay(self, entry: Entry, until: float) -> None:
        entry.phase = DELAYED
        self.timers.set(entry, until)

    def _make_ready(self, lane: LaneState, entry: Entry, since: float, now: float) -> None:
        entry.phase = READY
        lane.ready_at[entry] = since
        lane.enqueue(entry, now)
        if lane.bound.drops is not None:
            lane.bound.drops.move(entry)
        if entry.spec.expires is not None and entry.started_at == NOT_YET:
            self.timers.set(entry, since + entry.spec.expires)

    def _stop_waiting(self, lane: LaneState, entry: Entry, now: float) -> None:
        self.timers.unset(entry)
        if entry.phase == READY:
            lane.dequeue(entry)
        if entry in lane.bound.blocked:
            lane.bound.unblock(entry)
        else:
            lane.bound.leave(entry)
        if entry.key is not None:
            lane.keys.refresh(lane.keys.named(entry.key), now)
        self.wake()

    def _charge(self, lane: LaneState, entry: Entry, now: float) -> None:
        """Count a new attempt against the rates that it passed, and its key's limit."""
        if entry.phase == SUSPENDED:
            return  # going on from a checkpoint is no new attempt
        cost = entry.spec.cost
        if self.capacity.restricts:
            self.capacity.take(cost, now)
        if lane.restricts:
            lane.take(cost, now)
        if entry.key is not None:
            key = lane.keys.named(entry.key)
            key.running += 1
            if key.restricts:
                key.take(cost, now)

    def _occupy(self, lane: LaneState, run: list[Entry], now: float) -> None:
        """Put dequeued jobs on workers. Only the first can have a key, or have run before."""
        first, bound = run[0], lane.bound
        has_blocked = len(bound.blocked) > 0
        for entry in run:
            if has_blocked and entry in bound.blocked:
                self.admit(entry)
            spec = entry.spec
            if entry.phase == SUSPENDED:
                self._timeouts.resume(entry, SUSPENDED, now)
            elif spec.timeout is not None:
                self.timers.set(entry, now + spec.timeout)
            elif entry.timer is not None:
                self.timers.unset(entry)
            entry.phase = RUNNING
            if entry.started_at == NOT_YET:
                entry.started_at = now
            if spec.preemptible:
                self.preemption.add(lane, entry)
        bound.leave(first, len(run))
        self.capacity.count_running(lane, len(run))
        if lane.adaptive is not None:
            lane.adaptive.in_use = lane.running
        if first.key is not None:
            lane.keys.refresh(lane.keys.named(first.key), now)
        if self.nesting.in_use and first in self.nesting.waits:
            self.nesting.set_parked(first, True, now)

    def _throttles(self, lane: LaneState | None, key: Hashable) -> list[Throttle]:
        if key is None:
            return [self.capacity if lane is None else lane]
        lanes = self.lanes if lane is None else [lane]
        return [each.keys.named(key) for each in lanes]

    def _update_key(self, lane: LaneState, key: Key, now: float) -> None:
        lane.keys.update(key, now)
        self._review(key, now)
        self.wake()

    def _review(self, throttle: Throttle, now: float) -> None:
        if isinstance(throttle, Key):
            lane = self.lanes[throttle.lane]
            lane.keys.refresh(throttle, now)
            if lane.bound.drops is not None:
                lane.bound.drops.reconsider(throttle.name)

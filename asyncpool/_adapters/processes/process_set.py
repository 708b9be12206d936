"""Starts, replaces and stops the processes of one set, on one loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Final

import anyio

from asyncpool._adapters.processes.call import FAILED_HERE, RemoteCall
from asyncpool._adapters.processes.process import ChildProcess, ProcessSettings, State
from asyncpool._adapters.processes.transport import CANCELLED
from asyncpool._base.errors import PoolClosed
from asyncpool._base.log import log
from asyncpool._base.rates import RateLimiter
from asyncpool._base.timers import Timer
from asyncpool._base.waiting import Notifier
from asyncpool._core.lowlevel import BorrowerQueue

# Seconds for which a kind of call is shut out before it gets a spare, and for which async calls
# wait for the newcomers of a set that grows.
PATIENCE: Final = 1.0
MOST_KILLED_STARTS: Final = 5  # in a row, before the waiting calls fail
LONGEST_BACKOFF: Final = 30.0


class ProcessSet:
    """Keeps up the number of processes, and backs off when they fail to start."""

    def __init__(self, settings: ProcessSettings) -> None:
        self.loop = asyncio.get_running_loop()
        self.is_closed = False
        self._settings = settings
        self._children: list[ChildProcess] = []
        self._scheduler = CallScheduler(settings.count, self._served)
        self._changed = Notifier()
        self._keeps_full = False  # or else it grows with the calls
        self._is_aborted = False
        self._failures = 0  # to start, in a row
        self._start_error: Exception | None = None
        self._is_filling = False
        self._largest = 0  # that it has been
        self._growing: list[ChildProcess] = []  # which have made it larger, and are still starting
        self._backoff, self._spare, self._growth_timer = Timer(), Timer(), Timer()

    def place(self, call: RemoteCall) -> None:
        self._scheduler.place(call)
        if len(self._children) < self._settings.count:
            self._grow()

    def check_open(self) -> None:
        if self.is_closed:
            raise PoolClosed(
                "these Processes are closed: enter them before the pool that uses them"
            )

    async def fill(self) -> None:
        """Start all the processes, and keep their number up. Raises what stops one starting."""
        self._keeps_full, self._is_filling, self._start_error = True, True, None
        self._backoff.cancel()
        self._grow()
        try:
            while len(self._scheduler.ready) < self._settings.count:
                if self._start_error is not None:
                    raise self._start_error
                self.check_open()
                await self._changed.wait()
        finally:
            self._is_filling = False

    def begin_closing(self, abort: bool) -> None:
        self.is_closed = True
        if abort:
            self._abort()
        self._served()

    async def close(self, abort: bool) -> None:
        """Stop them all. An interruption aborts the calls, and one after that kills."""
        self.begin_closing(abort)
        with anyio.CancelScope(shield=abort):
            await self._changed.wait_through_cancellation(self.is_over, self._on_cancel)

    def is_over(self) -> bool:
        return self.is_closed and not self._children and not self._scheduler.waiting

    def abandon(self) -> None:
        """Kill them all without waiting, as the loop has closed."""
        self.is_closed = True
        for child in self._children:
            child.abandon()

    def _abort(self) -> None:
        self._is_aborted = True
        self._scheduler.end_waiting(None)
        for child in self._children:
            child.abort()
        self._served()

    def _on_cancel(self, _: BaseException) -> None:
        if self._is_aborted:
            for child in self._children:
                child.kill("closing was cancelled")
        self._abort()

    # Keeping up their number

    def _grow(self) -> None:
        count, waiting = self._settings.count, self._scheduler.waiting
        wanted = waiting + sum(len(child.calls) for child in self._children)
        if self.is_closed and not waiting:
            return
        if self._backoff.is_set and not (waiting and self._none_is(State.STARTING, State.READY)):
            return
        for _ in range((count if self._keeps_full else min(count, wanted)) - self._places_taken()):
            self._start_one()

    def _places_taken(self) -> int:
        """How many count. One that finishes its async calls may take any time, so it does not."""
        draining = sum(m.state is State.RETIRED and not m.runs_plain for m in self._children)
        return len(self._children) - min(draining, self._settings.count)

    def _start_one(self) -> None:
        try:
            child = ChildProcess(
                self._settings, self._review, self._scheduler.serve_soon, self._ended
            )
        except Exception as error:  # as when no file descriptors are left
            self._failed_to_start(error, may_be_chance=False)
        else:
            self._children.append(child)
            if self._largest < min(len(self._children), self._settings.count):
                self._largest += 1
                self._growing.append(child)
                self._await_growth()

    def _await_growth(self) -> None:
        self._growing = [each for each in self._growing if each.state is State.STARTING]
        self._scheduler.expects_more = bool(self._growing)
        if not self._growing:
            self._growth_timer.cancel()
        elif self._scheduler.ready and not self._growth_timer.is_set:
            self._growth_timer.set(PATIENCE, self._stop_awaiting_growth)

    def _stop_awaiting_growth(self) -> None:
        self._growing.clear()
        self._review()

    def _none_is(self, *states: State) -> bool:
        return not any(child.state in states for child in self._children)

    def _review(self) -> None:
        self._scheduler.ready = [each for each in self._children if each.state is State.READY]
        self._await_growth()
        self._scheduler.serve_soon()
        self._grow()
        self._changed.notify()

    def _served(self) -> None:
        if self._scheduler.waiting:
            self._grow()
        elif self.is_closed:
            self._backoff.cancel()
            for child in self._children:
                child.retire()
            self._changed.notify()
        if not (self._scheduler.waiting and self._scheduler.is_one_kind_shut_out()):
            self._spare.cancel()
        elif not self._spare.is_set:
            self._spare.set(PATIENCE, self._start_spare)

    def _start_spare(self) -> None:
        if self._places_taken() <= self._settings.count and not self._backoff.is_set:
            self._start_one()
        self._served()

    def _ended(self, child: ChildProcess, unseen: list[RemoteCall]) -> None:
        self._children.remove(child)
        for call in unseen:
            call.was_returned = True
            self._scheduler.enqueue(call)
        if self._is_aborted:
            self._scheduler.end_waiting(None)
        if child.start_error is not None:
            self._failed_to_start(child.start_error, child.died_by_signal)
        else:
            self._failures = 0
        self._review()

    def _failed_to_start(self, error: Exception, may_be_chance: bool) -> None:
        self._start_error = error
        self._back_off()
        has_tried = self._none_is(State.STARTING) or self._failures >= self._settings.count
        is_hopeless = has_tried and (not may_be_chance or self._failures >= MOST_KILLED_STARTS)
        if is_hopeless and self._scheduler.waiting and not self._scheduler.ready:
            self._scheduler.end_waiting(partial(_no_process, error))
            self._served()
        elif not self._is_filling and not self._is_aborted:
            log.error("process failed to start", exc_info=error)
        self._changed.notify()

    def _back_off(self) -> None:
        self._failures += 1
        if not self._is_aborted:
            self._backoff.set(min(0.05 * 2 ** min(self._failures, 10), LONGEST_BACKOFF), self._grow)


def _no_process(cause: Exception) -> Exception:
    error = anyio.BrokenWorkerProcess(f"no process could start: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


# From a call's end to the first step of the job that takes over its worker, and one more.
STEPS_TO_NEXT_JOB: Final = 5


class CallScheduler:
    """Decides which waiting call goes to which process.

    A process runs one kind of call at a time: a plain call would stall the async ones beside it,
    and cancelling it would kill them. `on_served` is called whenever this has placed all that it
    can, or the last call has left.
    """

    def __init__(self, count: int, on_served: Callable[[], None]) -> None:
        self.ready: list[ChildProcess] = []
        self.waiting = 0
        self.expects_more = False  # processes, so the ready ones must not take all async calls
        self._count = count
        self._on_served = on_served
        self._loop = asyncio.get_running_loop()
        self._plain: BorrowerQueue[RemoteCall] = BorrowerQueue()
        self._async: BorrowerQueue[RemoteCall] = BorrowerQueue()
        self._throttle = CallThrottle(self._offer_again)
        self._is_turn_coming = False  # nothing is placed before it

    def place(self, call: RemoteCall) -> None:
        if not self.waiting and (child := self._child_for(call.target.is_async)):
            self._run(call, child)
            return
        self.enqueue(call)
        if not self._is_turn_coming:
            self._serve()

    def enqueue(self, call: RemoteCall) -> None:
        call.on_cancel = self._withdraw
        call.count_as(is_running=False)
        self._queue_of(call).join(call, call.job, call.id)
        self.waiting += 1

    def serve_soon(self) -> None:
        """Place calls a few steps on, as the pool may be about to start a more urgent job."""
        if self.waiting and not self._is_turn_coming:
            self._is_turn_coming = True
            self._count_down(STEPS_TO_NEXT_JOB)

    def end_waiting(self, error_for: Callable[[], Exception] | None) -> None:
        for call in [*self._plain.waiters, *self._async.waiters, *self._throttle.held]:
            self._leave(call)
            call.end(*((CANCELLED, None) if error_for is None else (FAILED_HERE, error_for())))

    def is_one_kind_shut_out(self) -> bool:
        kinds = {child.runs_plain if child.calls else None for child in self.ready}
        return (kinds == {False} and bool(self._plain.waiters)) or (
            kinds == {True} and bool(self._async.waiters)
        )

    def _count_down(self, steps: int) -> None:
        if steps:
            self._loop.call_soon(self._count_down, steps - 1)
        else:
            self._serve()

    def _serve(self) -> None:
        self._is_turn_coming = False
        while choices := self._choices():
            (_, _, call), child = min(choices)
            self._queue_of(call).leave(call)
            if not self._throttle.holds(call):
                self.waiting -= 1
                self._run(call, child)
        self._on_served()

    def _run(self, call: RemoteCall, child: ChildProcess) -> None:
        if call.rates is not None:
            self._throttle.charge(call)
        child.run(call)

    def _offer_again(self, call: RemoteCall) -> None:
        self._queue_of(call).join(call, call.job, call.id)
        if not self._is_turn_coming:
            self._serve()

    def _choices(self) -> list[tuple[tuple[float, int, RemoteCall], ChildProcess]]:
        return [
            (queue.first(self._loop.time()), child)
            for is_async, queue in ((False, self._plain), (True, self._async))
            if queue.waiters and (child := self._child_for(is_async))
        ]

    def _child_for(self, is_async: bool) -> ChildProcess | None:
        usable = [child for child in self.ready if not child.runs_plain]
        running_plain = len(self.ready) - len(usable)
        if is_async and not self.expects_more:
            usable = [child for child in usable if not child.probe.is_blocked] or usable
            # The least busy ones are left to empty, for the plain calls that wait.
            most = max(1, self._count - running_plain - len(self._plain.waiters))
            if len(usable) > most:
                usable = sorted(usable, key=_load)[-most:]
            return min(usable, key=_load) if usable else None
        if running_plain < self._count:
            for child in usable:
                if not child.calls:
                    return child
        return None

    def _queue_of(self, call: RemoteCall) -> BorrowerQueue[RemoteCall]:
        return self._async if call.target.is_async else self._plain

    def _leave(self, call: RemoteCall) -> None:
        if call not in self._throttle.held:
            self._queue_of(call).leave(call)
        self._throttle.drop(call)
        self.waiting -= 1

    def _withdraw(self, call: RemoteCall) -> None:
        self._leave(call)
        call.end(CANCELLED, None)
        if not self.waiting:
            self._on_served()


def _load(child: ChildProcess) -> int:
    return len(child.calls)


EARLY: Final = 0.01  # seconds that a call may be ahead of its turn, so that late timers cost none


class CallThrottle:
    """Keeps calls that have waited together from starting together, in spite of their rates.

    Each rate has its own queue, so that one key's calls hold up no other's.
    """

    def __init__(self, release: Callable[[RemoteCall], None]) -> None:
        self.held: dict[RemoteCall, RateLimiter] = {}
        self._release = release
        self._loop = asyncio.get_running_loop()
        self._queues: dict[RateLimiter, tuple[BorrowerQueue[RemoteCall], Timer]] = {}
        self._released_by: dict[RemoteCall, RateLimiter] = {}

    def holds(self, call: RemoteCall) -> bool:
        """Whether a rate holds the call back.

        If so, it goes to `release` when its time has come.
        """
        if call.rates is None:
            return False
        had_its_turn = self._released_by.pop(call, None)
        for limiter in call.rates.limiters:
            must_queue = limiter in self._queues and limiter is not had_its_turn
            if must_queue or self._wait_for(limiter, call) > 0:
                self._hold(call, limiter)
                return True
        return False

    def charge(self, call: RemoteCall) -> None:
        assert call.rates is not None
        for limiter in call.rates.limiters:
            limiter.take(call.rates.cost, self._loop.time())

    def drop(self, call: RemoteCall) -> None:
        self._released_by.pop(call, None)
        if (limiter := self.held.pop(call, None)) is not None:
            queue, timer = self._queues[limiter]
            queue.leave(call)
            if not queue.waiters:
                timer.cancel()
                del self._queues[limiter]

    def _wait_for(self, limiter: RateLimiter, call: RemoteCall) -> float:
        assert call.rates is not None
        return limiter.opens_at(call.rates.cost) - EARLY - self._loop.time()

    def _hold(self, call: RemoteCall, limiter: RateLimiter) -> None:
        if limiter not in self._queues:
            self._queues[limiter] = BorrowerQueue(), Timer()
        queue, timer = self._queues[limiter]
        queue.join(call, call.job, call.id)
        self.held[call] = limiter
        if not timer.is_set:
            timer.set(max(0, self._wait_for(limiter, call)), self._open, limiter)

    def _open(self, limiter: RateLimiter) -> None:
        while limiter in self._queues:
            queue, timer = self._queues[limiter]
            *_, call = queue.first(self._loop.time())
            if (wait := self._wait_for(limiter, call)) > 0:
                return timer.set(wait, self._open, limiter)
            self.drop(call)
            self._released_by[call] = limiter
            self._release(call)
            if call in self._released_by and limiter in self._queues:  # no process has taken it yet
                return self._queues[limiter][1].set(EARLY / 10, self._open, limiter)

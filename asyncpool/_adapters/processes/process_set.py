"""Starts, replaces and stops the processes of one set, on one loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Final

import anyio

from asyncpool._adapters.processes.call import FAILED_HERE, Call
from asyncpool._adapters.processes.process import Member, Settings, State
from asyncpool._adapters.processes.transport import CANCELLED
from asyncpool._base.errors import PoolClosed
from asyncpool._base.log import log
from asyncpool._base.rates import RateLimiter
from asyncpool._base.timers import Alarm
from asyncpool._base.waiting import Signal
from asyncpool._core.lowlevel import Line

# Seconds for which a kind of call is shut out before it gets a spare, and for which async calls
# wait for the newcomers of a set that grows.
PATIENCE: Final = 1.0
MOST_KILLED_STARTS: Final = 5  # in a row, before the waiting calls fail
LONGEST_BACKOFF: Final = 30.0


class Fleet:
    def __init__(self, settings: Settings) -> None:
        self.loop = asyncio.get_running_loop()
        self.is_closed = False
        self._settings = settings
        self._members: list[Member] = []
        self._placer = Placer(settings.count, self._served)
        self._changed = Signal()
        self._keeps_full = False  # or else it grows with the calls
        self._is_aborted = False
        self._failures = 0  # to start, in a row
        self._start_error: Exception | None = None
        self._is_filling = False
        self._largest = 0  # that it has been
        self._newcomers: list[Member] = []  # which have made it larger, and are still starting
        self._backoff, self._spare, self._welcome = Alarm(), Alarm(), Alarm()

    def place(self, call: Call) -> None:
        self._placer.place(call)
        if len(self._members) < self._settings.count:
            self._grow()

    def check_open(self) -> None:
        if self.is_closed:
            raise PoolClosed(
                "these Processes are closed: enter them before the pool that uses them"
            )

    async def fill(self) -> None:
        """Start all the processes, and keep their number up. Raises what stops one starting."""
        self._keeps_full, self._is_filling, self._start_error = True, True, None
        self._backoff.unset()
        self._grow()
        try:
            while len(self._placer.ready) < self._settings.count:
                if self._start_error is not None:
                    raise self._start_error
                self.check_open()
                await self._changed.wait()
        finally:
            self._is_filling = False

    async def close(self, abort: bool) -> None:
        """An interruption aborts it. One after that kills the processes."""
        self.is_closed = True
        if abort:
            self._abort()
        self._served()
        with anyio.CancelScope(shield=abort):
            await self._changed.wait_out(self.is_over, self._hurry)

    def is_over(self) -> bool:
        return self.is_closed and not self._members and not self._placer.waiting

    def abandon(self) -> None:
        """For when its loop has closed."""
        self.is_closed = True
        for member in self._members:
            member.abandon()

    def _abort(self) -> None:
        self._is_aborted = True
        self._placer.end_waiting(None)
        for member in self._members:
            member.abort()
        self._served()

    def _hurry(self, _: BaseException) -> None:
        if self._is_aborted:
            for member in self._members:
                member.kill("closing was cancelled")
        self._abort()

    # Keeping up their number

    def _grow(self) -> None:
        count, waiting = self._settings.count, self._placer.waiting
        wanted = waiting + sum(len(member.calls) for member in self._members)
        if self.is_closed and not waiting:
            return
        if self._backoff.is_set and not (waiting and self._none_is(State.STARTING, State.READY)):
            return
        for _ in range((count if self._keeps_full else min(count, wanted)) - self._places_taken()):
            self._start_one()

    def _places_taken(self) -> int:
        """One that finishes its async calls may take any time, so it is replaced meanwhile."""
        draining = sum(m.state is State.RETIRED and not m.runs_plain for m in self._members)
        return len(self._members) - min(draining, self._settings.count)

    def _start_one(self) -> None:
        try:
            member = Member(self._settings, self._review, self._placer.serve_soon, self._ended)
        except Exception as error:  # as when no file descriptors are left
            self._failed_to_start(error, may_be_chance=False)
        else:
            self._members.append(member)
            if self._largest < min(len(self._members), self._settings.count):
                self._largest += 1
                self._newcomers.append(member)
                self._await_newcomers()

    def _await_newcomers(self) -> None:
        self._newcomers = [each for each in self._newcomers if each.state is State.STARTING]
        self._placer.expects_more = bool(self._newcomers)
        if not self._newcomers:
            self._welcome.unset()
        elif self._placer.ready and not self._welcome.is_set:
            self._welcome.set(PATIENCE, self._go_on_without_newcomers)

    def _go_on_without_newcomers(self) -> None:
        self._newcomers.clear()
        self._review()

    def _none_is(self, *states: State) -> bool:
        return not any(member.state in states for member in self._members)

    def _review(self) -> None:
        self._placer.ready = [each for each in self._members if each.state is State.READY]
        self._await_newcomers()
        self._placer.serve_soon()
        self._grow()
        self._changed.notify()

    def _served(self) -> None:
        if self._placer.waiting:
            self._grow()
        elif self.is_closed:
            self._backoff.unset()
            for member in self._members:
                member.retire()
            self._changed.notify()
        if not (self._placer.waiting and self._placer.is_one_kind_shut_out()):
            self._spare.unset()
        elif not self._spare.is_set:
            self._spare.set(PATIENCE, self._start_spare)

    def _start_spare(self) -> None:
        if self._places_taken() <= self._settings.count and not self._backoff.is_set:
            self._start_one()
        self._served()

    def _ended(self, member: Member, unseen: list[Call]) -> None:
        self._members.remove(member)
        for call in unseen:
            call.was_returned = True
            self._placer.enqueue(call)
        if self._is_aborted:
            self._placer.end_waiting(None)
        if member.start_error is not None:
            self._failed_to_start(member.start_error, member.died_by_signal)
        else:
            self._failures = 0
        self._review()

    def _failed_to_start(self, error: Exception, may_be_chance: bool) -> None:
        self._start_error = error
        self._back_off()
        has_tried = self._none_is(State.STARTING) or self._failures >= self._settings.count
        is_hopeless = has_tried and (not may_be_chance or self._failures >= MOST_KILLED_STARTS)
        if is_hopeless and self._placer.waiting and not self._placer.ready:
            self._placer.end_waiting(partial(_no_process, error))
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


class Placer:
    """`on_served` is called whenever it has placed all that it can, or the last call has left."""

    def __init__(self, count: int, on_served: Callable[[], None]) -> None:
        self.ready: list[Member] = []
        self.waiting = 0
        self.expects_more = False  # processes, so the ready ones must not take all async calls
        self._count = count
        self._on_served = on_served
        self._loop = asyncio.get_running_loop()
        self._plain: Line[Call] = Line()
        self._async: Line[Call] = Line()
        self._spacing = Spacing(self._offer_again)
        self._is_turn_coming = False  # nothing is placed before it

    def place(self, call: Call) -> None:
        if not self.waiting and (member := self._member_for(call.target.is_async)):
            self._run(call, member)
            return
        self.enqueue(call)
        if not self._is_turn_coming:
            self._serve()

    def enqueue(self, call: Call) -> None:
        call.on_cancel = self._withdraw
        call.count_as(is_running=False)
        self._line_of(call).join(call, call.job, call.id)
        self.waiting += 1

    def serve_soon(self) -> None:
        """Not at once: the pool may be about to start a job that is more urgent than any here."""
        if self.waiting and not self._is_turn_coming:
            self._is_turn_coming = True
            self._count_down(STEPS_TO_NEXT_JOB)

    def end_waiting(self, error_for: Callable[[], Exception] | None) -> None:
        for call in [*self._plain.waiters, *self._async.waiters, *self._spacing.held]:
            self._leave(call)
            call.end(*((CANCELLED, None) if error_for is None else (FAILED_HERE, error_for())))

    def is_one_kind_shut_out(self) -> bool:
        kinds = {member.runs_plain if member.calls else None for member in self.ready}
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
            (_, _, call), member = min(choices)
            self._line_of(call).leave(call)
            if not self._spacing.holds(call):
                self.waiting -= 1
                self._run(call, member)
        self._on_served()

    def _run(self, call: Call, member: Member) -> None:
        if call.gates is not None:
            self._spacing.charge(call)
        member.run(call)

    def _offer_again(self, call: Call) -> None:
        self._line_of(call).join(call, call.job, call.id)
        if not self._is_turn_coming:
            self._serve()

    def _choices(self) -> list[tuple[tuple[float, int, Call], Member]]:
        return [
            (line.first(self._loop.time()), member)
            for is_async, line in ((False, self._plain), (True, self._async))
            if line.waiters and (member := self._member_for(is_async))
        ]

    def _member_for(self, is_async: bool) -> Member | None:
        usable = [member for member in self.ready if not member.runs_plain]
        running_plain = len(self.ready) - len(usable)
        if is_async and not self.expects_more:
            usable = [member for member in usable if not member.pulse.is_missing] or usable
            # The least busy ones are left to empty, for the plain calls that wait.
            most = max(1, self._count - running_plain - len(self._plain.waiters))
            if len(usable) > most:
                usable = sorted(usable, key=_load)[-most:]
            return min(usable, key=_load) if usable else None
        if running_plain < self._count:
            for member in usable:
                if not member.calls:
                    return member
        return None

    def _line_of(self, call: Call) -> Line[Call]:
        return self._async if call.target.is_async else self._plain

    def _leave(self, call: Call) -> None:
        if call not in self._spacing.held:
            self._line_of(call).leave(call)
        self._spacing.drop(call)
        self.waiting -= 1

    def _withdraw(self, call: Call) -> None:
        self._leave(call)
        call.end(CANCELLED, None)
        if not self.waiting:
            self._on_served()


def _load(member: Member) -> int:
    return len(member.calls)


EARLY: Final = 0.01  # seconds that a call may be ahead of its turn, so that late timers cost none


class Spacing:
    """Each rate has its own line, so that one key's calls hold up no other's."""

    def __init__(self, release: Callable[[Call], None]) -> None:
        self.held: dict[Call, RateLimiter] = {}
        self._release = release
        self._loop = asyncio.get_running_loop()
        self._lines: dict[RateLimiter, tuple[Line[Call], Alarm]] = {}
        self._released_by: dict[Call, RateLimiter] = {}

    def holds(self, call: Call) -> bool:
        """If so, it goes to `release` when its time has come."""
        if call.gates is None:
            return False
        had_its_turn = self._released_by.pop(call, None)
        for limiter in call.gates.limiters:
            must_queue = limiter in self._lines and limiter is not had_its_turn
            if must_queue or self._wait_for(limiter, call) > 0:
                self._hold(call, limiter)
                return True
        return False

    def charge(self, call: Call) -> None:
        assert call.gates is not None
        for limiter in call.gates.limiters:
            limiter.take(call.gates.cost, self._loop.time())

    def drop(self, call: Call) -> None:
        self._released_by.pop(call, None)
        if (limiter := self.held.pop(call, None)) is not None:
            line, alarm = self._lines[limiter]
            line.leave(call)
            if not line.waiters:
                alarm.unset()
                del self._lines[limiter]

    def _wait_for(self, limiter: RateLimiter, call: Call) -> float:
        assert call.gates is not None
        return limiter.opens_at(call.gates.cost) - EARLY - self._loop.time()

    def _hold(self, call: Call, limiter: RateLimiter) -> None:
        if limiter not in self._lines:
            self._lines[limiter] = Line(), Alarm()
        line, alarm = self._lines[limiter]
        line.join(call, call.job, call.id)
        self.held[call] = limiter
        if not alarm.is_set:
            alarm.set(max(0, self._wait_for(limiter, call)), self._open, limiter)

    def _open(self, limiter: RateLimiter) -> None:
        while limiter in self._lines:
            line, alarm = self._lines[limiter]
            *_, call = line.first(self._loop.time())
            if (wait := self._wait_for(limiter, call)) > 0:
                return alarm.set(wait, self._open, limiter)
            self.drop(call)
            self._released_by[call] = limiter
            self._release(call)
            if call in self._released_by and limiter in self._lines:  # no process has taken it yet
                return self._lines[limiter][1].set(EARLY / 10, self._open, limiter)

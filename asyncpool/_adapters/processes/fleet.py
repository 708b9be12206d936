"""Starts, replaces and stops the processes of one set, on one loop."""

import asyncio
from functools import partial
from typing import Final

import anyio

from asyncpool._adapters.processes.call import Call
from asyncpool._adapters.processes.cancelling import Alarm
from asyncpool._adapters.processes.member import Member, Settings, State
from asyncpool._adapters.processes.placing import Placer
from asyncpool._base.errors import PoolClosed
from asyncpool._base.log import log
from asyncpool._base.waiting import Signal

PATIENCE: Final = 1.0  # seconds for which one kind of call is shut out before it gets a spare
STRAGGLING: Final = 0.25  # seconds for which a burst of async calls waits for all to be ready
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
        self._backoff, self._is_backing_off = Alarm(), False
        self._spare, self._is_spare_due = Alarm(), False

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
        self._keeps_full, self._start_error, self._is_backing_off = True, None, False
        self._grow()
        while len(self._placer.ready) < self._settings.count:
            if self._start_error is not None:
                raise self._start_error
            self.check_open()
            await self._changed.wait()

    async def close(self, abort: bool) -> None:
        """An interruption cancels the calls if there are any, and else kills the processes."""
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
            member.stop()
        self._changed.notify()

    def _hurry(self, _: BaseException) -> None:
        if all(member.state is State.STOPPING for member in self._members):
            for member in self._members:
                member.kill("closing was cancelled")
        self._abort()

    # Keeping up their number

    def _grow(self) -> None:
        count, waiting = self._settings.count, self._placer.waiting
        wanted = waiting + sum(len(member.calls) for member in self._members)
        if self.is_closed and not waiting:
            return
        if self._is_backing_off and not (waiting and self._none_is(State.STARTING, State.READY)):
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
        except OSError as error:  # no file descriptors are left
            self._failed_to_start(error, may_pass=False)
        else:
            self._members.append(member)

    def _none_is(self, *states: State) -> bool:
        return not any(member.state in states for member in self._members)

    def _review(self) -> None:
        placer = self._placer
        before, placer.ready = placer.ready, [m for m in self._members if m.state is State.READY]
        if len(placer.ready) > len(before) and not self._none_is(State.STARTING):
            placer.hold(STRAGGLING)
        else:
            placer.serve_soon()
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
        is_shut_out = self._placer.waiting > 0 and self._placer.is_one_kind_shut_out()
        if is_shut_out != self._is_spare_due:
            self._is_spare_due = is_shut_out
            self._spare.set(PATIENCE if is_shut_out else None, self._start_spare)

    def _start_spare(self) -> None:
        self._is_spare_due = False
        if self._places_taken() <= self._settings.count and not self._is_backing_off:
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
        elif member.calls_taken:
            self._failures = 0
        elif not self.is_closed:  # it may do so each time
            self._back_off()
        self._review()

    def _failed_to_start(self, error: Exception, may_pass: bool) -> None:
        is_heard = self._keeps_full and bool(self._changed.waiters) and not self.is_closed
        self._start_error = error
        self._back_off()
        has_tried = self._none_is(State.STARTING) or self._failures >= self._settings.count
        is_hopeless = has_tried and (not may_pass or self._failures >= MOST_KILLED_STARTS)
        if is_hopeless and self._placer.waiting and not self._placer.ready:
            self._placer.end_waiting(partial(_no_process, error))
            self._served()
        elif not is_heard and not self._is_aborted:
            log.error("process failed to start", exc_info=error)
        self._changed.notify()

    def _back_off(self) -> None:
        self._failures += 1
        self._is_backing_off = True
        self._backoff.set(
            min(0.05 * 2 ** min(self._failures, 10), LONGEST_BACKOFF), self._try_again
        )

    def _try_again(self) -> None:
        self._is_backing_off = False
        self._grow()


def _no_process(cause: Exception) -> Exception:
    error = anyio.BrokenWorkerProcess(f"no process could start: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error

"""Starts, replaces and stops the processes of one set, on one loop."""

import asyncio
from functools import partial
from typing import Final

import anyio

from asyncpool._adapters.processes.call import Call
from asyncpool._adapters.processes.member import Member, Settings, State
from asyncpool._adapters.processes.placing import Placer
from asyncpool._base.alarm import Alarm
from asyncpool._base.errors import PoolClosed
from asyncpool._base.log import log
from asyncpool._base.waiting import Signal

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

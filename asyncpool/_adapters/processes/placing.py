"""Which call goes to which process.

A process runs one kind of call at a time. A plain call would stall the async ones beside it, and
cancelling it would kill them.
"""

import asyncio
from collections.abc import Callable
from typing import Final

from asyncpool._adapters.processes.call import FAILED_HERE, Call
from asyncpool._adapters.processes.member import Member
from asyncpool._adapters.processes.spacing import Spacing
from asyncpool._adapters.processes.wire import CANCELLED
from asyncpool._core.running import Line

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

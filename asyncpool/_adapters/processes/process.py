"""One process, as the parent sees it: its state, its calls and its end."""

from __future__ import annotations

import asyncio
import enum
from collections.abc import Callable, Sized
from contextvars import Context
from dataclasses import dataclass
from time import monotonic
from typing import Any, Final

from anyio import BrokenWorkerProcess

from asyncpool._adapters.processes import child, errors, logs, pickling, transport
from asyncpool._adapters.processes.call import FAILED_HERE, RemoteCall
from asyncpool._adapters.processes.pickling import ChildsMain
from asyncpool._adapters.processes.transport import ParentTransport
from asyncpool._base.log import guarded, log
from asyncpool._base.spawn import Subprocess, describe
from asyncpool._base.tasks import LAST_CHANCE, detach
from asyncpool._base.timers import Timer
from asyncpool._core.lowlevel import cleanup_of

MIN_UPTIME: Final = 1.0  # seconds; to die unused so soon after being ready is to fail to start


@dataclass(frozen=True)
class ProcessSettings:
    count: int
    lifespan: Callable[[], object] | None
    max_jobs: int | None
    startup: float | None
    cleanup: float | None


class State(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    RETIRED = enum.auto()  # it finishes its async calls or its plain one, and takes no more
    STOPPING = enum.auto()


class ChildProcess:
    """Sends calls to one process, and acts on what it says and on its end.

    `on_change` is called when its state changes, and `on_free` when it can take any call.

    `on_end` gets it once it is gone, with the calls that it never saw.
    """

    _main: ChildsMain  # from its hello

    def __init__(
        self,
        settings: ProcessSettings,
        on_change: Callable[[], None],
        on_free: Callable[[], None],
        on_end: Callable[[ChildProcess, list[RemoteCall]], None],
    ) -> None:
        self.state = State.STARTING
        self.calls: dict[int, RemoteCall] = {}  # one plain call, or any number of async ones
        self.runs_plain = False
        self._calls_taken = 0
        self.start_error: Exception | None = None
        self.died_by_signal = False  # and not by ours
        self._settings = settings
        self._on_change = on_change
        self._on_free = on_free
        self._on_end = on_end
        self._log_settings: logs.LogSettings | None = None
        self._was_told_to_stop = False
        self._why_killed: str | None = None
        self._ready_at: float | None = None
        self._is_importing = False
        self._startup, self._exit = Timer(), Timer()
        self._channel = channel = ParentTransport(self._receive)
        self.probe = LoopProbe(channel.send)
        self._canceller = CallCanceller(
            self.calls, self.probe, settings.cleanup, channel.send, self.retire, self.kill
        )
        try:
            arguments = channel.theirs, pickling.left_out()
            self._process = Subprocess(child.serve, *arguments, dies_with_us=True)
        except BaseException:
            channel.close()
            raise
        self._startup.set(settings.startup, self._too_slow)
        detach(asyncio.create_task(self._live(), name="asyncpool process", context=Context()))

    def run(self, call: RemoteCall) -> None:
        try:
            request = call.context.run(call.request, self._main)
        except TypeError as error:
            call.end(FAILED_HERE, error.with_traceback(None))
            return
        if logs.current_settings() is not self._log_settings:
            self._send_log_settings()
        self.calls[call.id] = call
        call.sent_at = self._channel.written
        call.count_as(is_running=not self._is_importing)
        if call.target.is_async:
            if len(self.calls) == 1:
                self.probe.start()
            call.on_cancel = self._canceller.cancel
            self._channel.send(request)
        else:
            self.runs_plain = True
            call.on_cancel = lambda _: self.kill("its call was cancelled")
            self._channel.send_now(request)
        self._calls_taken += 1
        if self._calls_taken == self._settings.max_jobs:
            self.retire()

    def retire(self) -> None:
        if not self.calls:
            self.stop()
        elif self.state is State.READY:
            self._become(State.RETIRED)

    def stop(self) -> None:
        """Have it cancel its calls, leave its lifespan and exit."""
        if self.state is State.STOPPING:
            return
        self._was_told_to_stop = True
        if self.runs_plain or not self._is_set_up:
            self.kill("it was told to stop")
        else:
            self._channel.send_now((transport.STOP,))
            self._exit.set(self._settings.cleanup, self._exit_timed_out)
            self._become(State.STOPPING)

    def abort(self) -> None:
        """Stop, and do not wait for a start."""
        if self._ready_at is None:
            self.kill("it was told to stop")
        self.stop()

    def kill(self, why: str) -> None:
        self._why_killed = self._why_killed or why
        self._process.kill()
        self._become(State.STOPPING)

    def abandon(self) -> None:
        """Kill it without waiting, as its loop has closed."""
        self._process.kill()
        self._channel.close()

    @property
    def _is_set_up(self) -> bool:
        return self._log_settings is not None

    def _too_slow(self) -> None:
        self.kill(f"starting or importing took over startup={self._settings.startup:g} s")
        if self._ready_at is None:
            self.start_error = BrokenWorkerProcess(f"a process was killed, as {self._why_killed}")

    def _become(self, state: State) -> None:
        if state is not self.state:
            self.state = state
            self._on_change()

    def _exit_timed_out(self) -> None:
        fields = {"pid": self._process.pid, "cleanup": self._settings.cleanup}
        self.kill("it did not exit in time")
        if self._ready_at is not None:
            log.error("process did not exit in time, and is killed", **fields)

    # What it says

    def _receive(self, messages: list[transport.Message]) -> None:
        for message in messages:
            kind = message[0]
            if kind in transport.ENDINGS:
                self._call_ended(*message)
            elif kind == transport.RECORD:
                context = self.calls[message[1]].context if message[1] in self.calls else Context()
                context.run(guarded, "log handler", logs.handle, message[2])
            elif kind == transport.PONG:
                self.probe.answered()
            elif kind == transport.IMPORTING:
                self._note_importing(message[1])
            elif kind == transport.LIFESPAN_ENDED:
                self._lifespan_ended(errors.unpack(message[1], "lifespan"))
            elif kind == transport.FAILED_TO_START:
                self._cannot_start(errors.unpack(message[1], "lifespan"))
            elif kind == transport.HELLO and self.state is State.STARTING:
                self._set_up(message[1])
            elif kind == transport.READY:
                self._ready_at = monotonic()
                self._startup.cancel()
                if self.state is State.STARTING:
                    self._become(State.READY)

    def _note_importing(self, is_importing: bool) -> None:
        self._is_importing = is_importing
        self._startup.set(self._settings.startup if is_importing else None, self._too_slow)
        for call in self.calls.values():
            call.count_as(is_running=not is_importing)

    def _lifespan_ended(self, error: Exception) -> None:
        if self._calls_taken or self._was_told_to_stop:
            self.retire()
            log.error("lifespan failed", pid=self._process.pid, exc_info=error)
        else:
            self._cannot_start(error)

    def _set_up(self, main: ChildsMain) -> None:
        self._main, lifespan = main, self._settings.lifespan
        try:
            pickled = None if lifespan is None else pickling.dumps(lifespan, main, is_lifespan=True)
        except Exception as error:
            self._cannot_start(pickling.cannot("pickle", "the lifespan", error))
        else:
            self._send_log_settings()
            self._channel.send_now((transport.SET_UP, pickled))

    def _cannot_start(self, error: Exception) -> None:
        self.start_error = error
        self.kill("it cannot start")

    def _send_log_settings(self) -> None:
        self._log_settings = logs.current_settings()
        self._channel.send((transport.LOGGERS, self._log_settings))

    def _call_ended(self, kind: int, call_id: int, payload: Any) -> None:
        self.calls.pop(call_id).end(kind, payload)
        if self._canceller.timers:
            self._canceller.call_ended(call_id)
        if not self.calls:
            self.runs_plain = False
            self.probe.stop()
            if self.state is State.RETIRED:
                self.stop()
            else:
                self._on_free()

    # Its end

    async def _live(self) -> None:
        await self._channel.open()
        ending = await self._process.ended
        was, was_idle = self.state, not self.calls
        self._become(State.STOPPING)
        read = await self._channel.drain()
        self._channel.close()
        self._canceller.close()
        self.probe.stop()
        self._startup.cancel()
        self._exit.cancel()
        if isinstance(ending, Exception):
            self.start_error, ending = ending, None
        self.died_by_signal = (ending or 0) < 0 and self._why_killed is None
        cause = f"was killed, as {self._why_killed}" if self._why_killed else describe(ending)
        if was is State.STARTING and self.start_error is None:
            self.start_error = self._died_starting(cause)
        elif was is State.READY and self._is_new():
            self.start_error = BrokenWorkerProcess(f"a process {cause} as soon as it was ready")
        self._on_end(self, self._end_calls(read, cause))
        if was is State.READY and was_idle and self.start_error is None:
            log.error("idle process died", pid=self._process.pid, cause=cause)

    def _is_new(self) -> bool:
        return not self._calls_taken and monotonic() < (self._ready_at or 0) + MIN_UPTIME

    def _died_starting(self, cause: str) -> BrokenWorkerProcess:
        problem = f"a process {cause} before it was ready"
        if not self._is_set_up and not self.died_by_signal:
            problem += (
                ". It imports your main module, and stderr shows how that went: "
                "keep the program's work under if __name__ == '__main__'"
            )
        return BrokenWorkerProcess(problem)

    def _end_calls(self, bytes_read: int, cause: str) -> list[RemoteCall]:
        unseen = []
        for call in self.calls.values():
            if call.is_cancelled or self._was_told_to_stop:
                call.end(transport.CANCELLED, None)
            elif call.sent_at >= bytes_read and not call.was_returned:
                unseen.append(call)
            else:
                problem = f"the process that ran {call.target.name}() died: it {cause}"
                call.end(FAILED_HERE, BrokenWorkerProcess(problem))
        self.calls.clear()
        return unseen


# Seconds from a second cancellation to the kill, which should come before a pool abandons the job.
UNTIL_STUCK: Final = LAST_CHANCE / 2


class CallCanceller:
    """Cancels the async calls of one process.

    A call is cancelled again when its time to clean up is over, as a job is. After that it is
    stuck: only a kill can end it, and that waits until it would harm no other call.
    """

    def __init__(
        self,
        calls: Sized,
        probe: LoopProbe,
        cleanup: float | None,
        send: Callable[[transport.Message], None],
        retire: Callable[[], None],
        kill: Callable[[str], None],
    ) -> None:
        self.timers: dict[int, Timer] = {}  # of every call that is cancelled
        self._twice: set[int] = set()
        self._stuck: set[int] = set()
        self._watch = Timer()
        self._probe = probe
        self._calls = calls
        self._cleanup = cleanup
        self._send = send
        self._retire = retire
        self._kill = kill

    def cancel(self, call: RemoteCall) -> None:
        self._send((transport.CANCEL, call.id))
        if call.id not in self.timers:
            timer = self.timers[call.id] = Timer()
            timer.set(cleanup_of(call.job, self._cleanup), self.cancel, call)
        elif call.id not in self._twice:
            self._twice.add(call.id)
            self.timers[call.id].set(UNTIL_STUCK, self._give_up, call)

    def call_ended(self, call_id: int) -> None:
        """Forget a call, whether it was cancelled or not."""
        if call_id in self.timers:
            self.timers.pop(call_id).cancel()
            self._twice.discard(call_id)
            self._stuck.discard(call_id)
        self._kill_if_all_are_stuck()
        if not self._stuck:
            self._watch.cancel()

    def close(self) -> None:
        for timer in (*self.timers.values(), self._watch):
            timer.cancel()

    def _give_up(self, call: RemoteCall) -> None:
        self._stuck.add(call.id)
        if len(self._stuck) == 1:
            log.error("cancelled call will not end; replacing its process", call=call.target.name)
            self._retire()
            self._watch.set(self._cleanup, self._kill_if_blocked)
        self._kill_if_all_are_stuck()

    def _kill_if_all_are_stuck(self) -> None:
        if self._stuck and len(self._stuck) == len(self._calls):
            self._kill("its calls would not end")

    def _kill_if_blocked(self) -> None:
        """Kill a process whose loop is blocked for good, as its other calls would never end."""
        assert self._cleanup is not None
        if self._probe.is_blocked and self._probe.silent_for() >= self._cleanup:
            self._kill(f"its event loop was blocked for over {self._cleanup:g} s")
        else:
            self._watch.set(INTERVAL, self._kill_if_blocked)


INTERVAL: Final = 0.2  # seconds


class LoopProbe:
    """Tells whether a process's loop is blocked, while it has async calls."""

    def __init__(self, send: Callable[[transport.Message], None]) -> None:
        self.is_blocked = False
        self._asked_at: float | None = None  # until it answers
        self._timer = Timer()
        self._send = send

    def start(self) -> None:
        self._timer.set(INTERVAL, self._check)

    def stop(self) -> None:
        self._timer.cancel()

    def answered(self) -> None:
        self.is_blocked, self._asked_at = False, None

    def silent_for(self) -> float:
        return 0 if self._asked_at is None else monotonic() - self._asked_at

    def _check(self) -> None:
        if self._asked_at is None:
            self._asked_at = monotonic()
            self._send((transport.PING,))
        else:
            self.is_blocked = True
        self.start()

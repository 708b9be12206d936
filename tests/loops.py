"""Event loops on a virtual clock, which jumps ahead whenever every task is blocked."""

import asyncio
import heapq
import itertools
import sys


class VirtualClock:
    def __init__(self):
        self._now = 0.0
        self._timers = []
        self._order = itertools.count()
        self._busy_steps = 1
        self._steps_at_this_time = 0
        super().__init__()
        super().call_soon(self._drive)

    def time(self):
        return self._now

    def call_soon(self, callback, *args, context=None):
        self._busy_steps = max(self._busy_steps, 1)
        return super().call_soon(callback, *args, context=context)

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self._order), handle))
        return handle

    def stop(self):
        self._busy_steps = 4  # so that no time passes on the way out
        super().stop()

    def _timer_handle_cancelled(self, handle):
        pass

    def _drive(self):
        self._steps_at_this_time += 1
        if self._steps_at_this_time > 200_000:
            self._steps_at_this_time = 0
            self.stop()  # something spins
        if self._busy_steps:
            self._busy_steps -= 1
        else:
            self._jump()
        super().call_soon(self._drive)

    def _jump(self):
        timers = self._timers
        while timers and timers[0][2].cancelled():
            heapq.heappop(timers)
        if not timers:
            self.stop()  # a deadlock: fail now, with "Event loop stopped before Future completed"
            return
        self._steps_at_this_time = 0
        self._now = max(self._now, timers[0][0])
        while timers and timers[0][0] <= self._now:
            self.call_soon(_run_unless_cancelled, heapq.heappop(timers)[2])


def _run_unless_cancelled(handle):
    if not handle.cancelled():
        handle._run()


class VirtualLoop(VirtualClock, asyncio.SelectorEventLoop):
    pass


def eager_loop():
    loop = VirtualLoop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


VIRTUAL = {"asyncio": VirtualLoop}
REAL = {"asyncio": asyncio.new_event_loop}

if sys.platform != "win32":
    import uvloop

    class VirtualUvloop(VirtualClock, uvloop.Loop):
        pass

    VIRTUAL["uvloop"] = VirtualUvloop
    REAL["uvloop"] = uvloop.new_event_loop

if sys.version_info >= (3, 12):
    VIRTUAL["eager"] = eager_loop

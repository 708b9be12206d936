"""How far a pool has got in closing."""

from collections.abc import Callable
from typing import Final

from asyncpool._base.functions import never
from asyncpool._base.waiting import Notifier
from asyncpool._core.record import Cancellation

POOL_CLOSED: Final = Cancellation("its pool closed")


class PoolStatus:
    def __init__(self) -> None:
        self.closing = False  # outside work is refused
        self.draining = True  # False once waiting jobs are to be cancelled, not run
        self.is_over = False  # nothing runs or ever will, whatever any count says
        # A loop that ends cancels every task itself. The sign of that is the dispatcher's.
        self.is_loop_ending: Callable[[], bool] = never
        self.changed = Notifier()  # the pool may have fallen idle, or finished closing
        self.leaving: set[Notifier] = set()  # of the blocks that wait for their jobs' end

    def begin_closing(self) -> None:
        self.closing = True

    def stop_draining(self) -> None:
        self.closing, self.draining = True, False

    def declare_over(self) -> None:
        self.is_over = True
        for signal in [self.changed, *self.leaving]:
            signal.notify()

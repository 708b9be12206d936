"""How far a pool has got in closing."""

from typing import Final

from asyncpool._base.waiting import Signal
from asyncpool._core.record import Cancellation

POOL_CLOSED: Final = Cancellation("its pool closed")


class PoolStatus:
    def __init__(self) -> None:
        self.closing = False  # outside work is refused
        self.draining = True  # False once waiting jobs are to be cancelled, not run
        self.changed = Signal()  # the pool may have fallen idle, or finished closing

    def begin_closing(self) -> None:
        self.closing = True

    def stop_draining(self) -> None:
        self.closing, self.draining = True, False

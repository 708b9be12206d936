"""Tells when an attempt does nothing but wait for something to run on, such as a process."""

from collections.abc import Callable


class Loans:
    """Its timeout clock stops while some of its calls wait and none runs.

    Were one that waits enough, a call that hangs could keep the rest waiting for ever.
    """

    def __init__(self, on_change: Callable[["Loans"], None]) -> None:
        self._on_change = on_change
        self._waiting = self._running = 0

    @property
    def only_waits(self) -> bool:
        return self._waiting > 0 and self._running == 0

    @property
    def are_over(self) -> bool:
        return self._waiting == self._running == 0

    def count(self, waiting: int, running: int) -> None:
        self._waiting += waiting
        self._running += running
        self._on_change(self)

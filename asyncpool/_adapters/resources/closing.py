"""The end of a `ResourcePool`'s block."""

import enum

import anyio

from asyncpool._adapters.resources.stock import Stock
from asyncpool._base.alarm import Alarm
from asyncpool._base.log import log
from asyncpool._core.running import LAST_CHANCE


class Step(enum.IntEnum):
    SERVING_WAITERS = enum.auto()
    AWAITING_BORROWERS = enum.auto()
    CLOSING = enum.auto()
    CANCELLING = enum.auto()
    GIVEN_UP = enum.auto()


class Closing:
    """Each step but the first has a time limit. A second interruption does not wait for that."""

    def __init__(self, stock: Stock, cleanup: float | None) -> None:
        self._stock = stock
        self._cleanup = cleanup
        self._step = Step.SERVING_WAITERS
        self._was_interrupted = False
        self._alarm = Alarm()

    async def wait(self, error: BaseException | None) -> None:
        self._stock.close(refuses_waiters=False)
        if error is not None:
            self._interrupted(error)
        try:
            with anyio.CancelScope(shield=error is not None):
                await self._stock.changed.wait_out(self._review, self._interrupted)
        finally:
            self._alarm.unset()

    def _review(self) -> bool:
        """Returns whether it is over."""
        while self._step < Step.CLOSING and not self._stock.is_in_use():
            self._go_on()
        return not self._stock.keepers or self._step is Step.GIVEN_UP

    def _interrupted(self, _: BaseException) -> None:
        if self._was_interrupted or self._step is Step.SERVING_WAITERS:
            self._go_on()
        self._was_interrupted = True

    def _go_on(self) -> None:
        stock, cleanup = self._stock, self._cleanup
        self._step = Step(min(self._step + 1, Step.GIVEN_UP))
        if self._step is Step.AWAITING_BORROWERS:
            stock.close(refuses_waiters=True)
            self._alarm.set(cleanup, self._go_on)
        elif self._step is Step.CLOSING:  # each keeper cancels its own closing after `cleanup`
            for keeper in stock.keepers:
                keeper.retire()
            self._alarm.set(None if cleanup is None else cleanup + LAST_CHANCE, self._go_on)
        elif self._step is Step.CANCELLING:
            for keeper in stock.keepers:
                keeper.cut_short()
            self._alarm.set(LAST_CHANCE, self._go_on)
        else:
            stock.changed.notify()
            log.error("resources would not close, and were abandoned", count=len(stock.keepers))

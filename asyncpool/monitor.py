"""A live table of a pool's lanes."""

from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import pairwise
from typing import Final

from asyncpool._base import checks
from asyncpool._base.extras import needs_extra
from asyncpool._base.hooks import ObservablePool
from asyncpool._base.log import printable
from asyncpool._base.stats import MISSING_BELOW, LaneStats

with needs_extra("rich", "asyncpool.monitor"):
    from rich import box
    from rich.table import Table
    from rich.text import Text

    from asyncpool._base.display import View

_BARS: Final = "▁▂▃▄▅▆▇█"
_HISTORY: Final = 10
_NUMBERS: Final = ("running", "queued", "failed", "jobs/s")
_WAITS: Final = ("wait p50", "p99", "oldest", "target")


@asynccontextmanager
async def live(pool: ObservablePool, *, every: float = 0.5) -> AsyncIterator[None]:
    """Show every lane on stderr for the length of the block, redrawn `every` so many seconds.

    Cancelling the block closes the display, and leaves the pool alone.
    """
    view = View(_LaneTable(pool).render, checks.positive("every", every))
    view.open()
    try:
        yield
    finally:
        view.close()


class _LaneTable:
    def __init__(self, pool: ObservablePool) -> None:
        self._pool = pool
        self._finished = {name: deque[int](maxlen=_HISTORY + 1) for name in pool.lanes}

    def render(self, on_terminal: bool) -> Table:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0, collapse_padding=True)
        table.add_column("lane", no_wrap=True, max_width=24)
        for heading in (*_NUMBERS, "trend", *_WAITS):
            table.add_column(heading, justify="left" if heading == "trend" else "right")
        for name, lane in self._pool.stats().lanes.items():
            history = self._finished[name]
            history.append(lane.succeeded + lane.failed)
            table.add_row(
                Text(printable(name) + (" (paused)" if lane.paused else ""), "bold"),
                f"{lane.running:,}/{lane.workers:,}",
                f"{lane.queued:,}",
                Text(f"{lane.failed:,}", "red" if lane.failed else ""),
                f"{lane.throughput:,.{0 if lane.throughput >= 100 else 1}f}",
                Text(_sparkline([b - a for a, b in pairwise(history)]), "cyan"),
                *map(_duration, (lane.wait.p50, lane.wait.p99, lane.oldest_wait)),
                _target(lane),
            )
        return table


def _sparkline(counts: Sequence[int]) -> str:
    top = max(counts, default=0) or 1
    return "".join(_BARS[count * (len(_BARS) - 1) // top] for count in counts).rjust(_HISTORY)


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    return f"{seconds:.1f}s" if seconds < 100 else f"{seconds / 60:.0f}min"


def _target(lane: LaneStats) -> Text:
    if lane.target is None:
        return Text("-")
    colour = "green" if lane.within_target >= MISSING_BELOW else "red"
    return Text(f"{lane.within_target:.0%} <{lane.target:g}s", colour)

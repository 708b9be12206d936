"""The bar behind `progress=True`."""

import asyncio
from collections.abc import Sized
from datetime import timedelta

from asyncpool._base.extras import needs_extra
from asyncpool._base.log import printable

with needs_extra("rich", "progress=True"):
    from rich import progress_bar
    from rich.console import RenderableType
    from rich.table import Table
    from rich.text import Text

    from asyncpool._base.display import View


class ProgressBar:
    """Shows how far a stream or a group has got.

    Counts in plain integers, and is drawn from a loop timer.

    With no `items`, as in a group, the total grows with each submission.
    """

    def __init__(self, label: str, items: object, total: int | None) -> None:
        self._label = printable(label)
        self._total = len(items) if total is None and isinstance(items, Sized) else total
        self._grows = items is None
        self._done = self._failed = self._reused = 0
        self._stopped = False

    def count_submission(self) -> None:
        if self._grows:
            self._total = (self._total or 0) + 1

    def advance(self, count: int, failed: bool) -> None:
        self._done += count
        self._failed += count * failed

    def count_reuse(self) -> None:
        """The next to be done comes from a journal, and so says nothing of the pace."""
        self._reused += 1

    def start(self) -> None:
        self._began = asyncio.get_running_loop().time()
        self._view = View(self._render, every=0.1)
        self._view.open()

    def stop(self) -> None:
        self._stopped = True
        self._view.close()
        del self._view

    def _render(self, on_terminal: bool) -> RenderableType:
        if not on_terminal:
            return Text(f"{self._label}: {self._status()}")
        total = self._done if self._stopped and self._total is None else self._total
        row = Table.grid(padding=(0, 1))
        bar = progress_bar.ProgressBar(total, self._done, width=16)
        row.add_row(Text(f"{self._label:10}"), bar, Text(self._status(), no_wrap=True))
        return row

    def _status(self) -> str:
        elapsed = asyncio.get_running_loop().time() - self._began
        rate = max(0, self._done - self._reused) / elapsed if elapsed else 0.0
        count = f"{self._done:,}" + ("" if self._total is None else f"/{self._total:,}")
        reused = f" ({self._reused:,} reused)" if self._reused else ""
        status = f"{count} done{reused}, {self._failed:,} failed, {rate:,.1f}/s"
        if self._total is not None and rate and not self._stopped:
            left = max(0, self._total - self._done) / rate
            return f"{status}, {timedelta(seconds=round(left))} left"
        return f"{status}, {timedelta(seconds=round(elapsed))} elapsed"

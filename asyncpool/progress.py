"""The bar behind `progress=True`."""

import asyncio
from datetime import timedelta
from typing import ClassVar, Final

from asyncpool.extras import needs_extra
from asyncpool.log import guarded

with needs_extra("rich", "progress=True"):
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TextColumn

from asyncpool.terminal import printable

REDRAW_EVERY: Final = 0.1
LINE_EVERY: Final = 10.0  # when stderr is a file or a pipe


class ProgressBar:
    """Counts in plain integers, and draws from a loop timer."""

    # Bars that are open together, such as the stages of a pipeline, share one display.
    _display: ClassVar[Progress | None] = None

    def __init__(self, label: str, total: int | None) -> None:
        self._label = printable(label)
        self._total = total
        self._done = self._failed = 0
        self._console = Console(stderr=True)
        self._row: tuple[Progress, TaskID] | None = None

    def expect_one_more(self) -> None:
        self._total = (self._total or 0) + 1

    def advance(self, count: int, failed: bool) -> None:
        self._done += count
        self._failed += count * failed

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._began = self._loop.time()
        if self._console.is_interactive:
            guarded("progress", self._add_row)
        self._schedule()

    def stop(self) -> None:
        self._timer.cancel()
        guarded("progress", self._draw)
        if self._row is not None:
            guarded("progress", self._finish_row, *self._row)

    def _schedule(self) -> None:
        every = LINE_EVERY if self._row is None else REDRAW_EVERY
        self._timer = self._loop.call_later(every, self._tick)

    def _tick(self) -> None:
        guarded("progress", self._draw)
        self._schedule()

    def _add_row(self) -> None:
        display = ProgressBar._display
        if display is None:
            display = ProgressBar._display = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TextColumn("{task.fields[status]}", markup=False),
                console=self._console,
                auto_refresh=False,
                # Results printed to a file or a pipe must not end up on stderr.
                redirect_stdout=Console().is_terminal,
            )
            display.start()
        self._row = display, display.add_task(self._label, total=self._total, status="")

    def _finish_row(self, display: Progress, row: TaskID) -> None:
        display.update(row, total=self._total or self._done)
        display.stop_task(row)
        if all(task.stop_time is not None for task in display.tasks):
            ProgressBar._display = None
            display.stop()

    def _draw(self) -> None:
        status = self._status()
        if self._row is None:
            self._console.out(f"{self._label}: {status}", highlight=False)
        else:
            display, row = self._row
            display.update(row, total=self._total, completed=self._done, status=status)
            display.refresh()

    def _status(self) -> str:
        elapsed = self._loop.time() - self._began
        rate = self._done / elapsed if elapsed else 0.0
        count = f"{self._done:,}" + ("" if self._total is None else f"/{self._total:,}")
        status = f"{count} done, {self._failed:,} failed, {rate:,.1f}/s"
        if self._total is not None and rate and self._done < self._total:
            return f"{status}, {timedelta(seconds=round((self._total - self._done) / rate))} left"
        return f"{status}, {timedelta(seconds=round(elapsed))} elapsed"

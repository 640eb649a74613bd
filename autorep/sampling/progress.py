"""PyMC's progress bars, for chains that each run in a nutpie sampler of their own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import nutpie
from pymc.progress_bar import NutpieProgressBarManager
from pymc.progress_bar.rich_progress import RichProgressBackend
from rich.progress import ProgressColumn, Task
from rich.table import Column
from rich.text import Text

from autorep.display import adapt_to_notebook
from autorep.options import RunOptions
from autorep.sampling.nutpie_chains import ProgressCallback

_SPEED_HEADING = "Speed"
_NUTPIE_CLOCK_RESOLUTION = 1e-3  # seconds


class _SpeedColumn(ProgressColumn):
    """Replaces PyMC's column, which shows 0 for a chain that finishes within a quarter second."""

    def __init__(self) -> None:
        super().__init__(Column(_SPEED_HEADING, no_wrap=True))
        self.text_by_bar: dict[int, str] = {}

    def render(self, task: Task) -> Text:
        return Text(self.text_by_bar.get(task.fields["task_idx"], ""))


@contextmanager
def show_progress_bars(options: RunOptions, tune: int) -> Iterator[ProgressCallback | None]:
    """Yield a thread-safe callback that updates the bars; None if they are disabled."""
    manager = NutpieProgressBarManager(
        options.chains, options.draws, options.progressbar, options.progressbar_theme
    )
    speed_column = _SpeedColumn()
    if isinstance(manager._backend, RichProgressBackend):
        display = manager._backend._progress
        display.columns = tuple(
            speed_column if column.get_table_column().header == _SPEED_HEADING else column
            for column in display.columns
        )
        adapt_to_notebook(display)
        if display.console.is_jupyter:  # there is room for the headings that PyMC truncates
            for column in display.columns[1:]:
                column.get_table_column().ratio = None
    not_started = SimpleNamespace(
        started=False,
        finished_draws=0,
        total_draws=tune + options.draws,
        divergent_draws=[],
        latest_num_steps=0,
        runtime_ms=0,
    )
    progress_by_chain: list[Any] = [not_started] * options.chains
    lock = threading.Lock()

    def update_bars(chain_index: int, progress: nutpie.ChainProgress) -> None:
        with lock:
            progress_by_chain[chain_index] = progress
            if manager.combined_progress:
                draw_count = sum(each.finished_draws for each in progress_by_chain)
                speed_column.text_by_bar[0] = _format_speed(draw_count, perf_counter() - start_time)
            else:
                speed_column.text_by_bar[chain_index] = _format_speed(
                    progress.finished_draws, progress.runtime_ms / 1000
                )
            manager.update(progress_by_chain)

    with manager:
        start_time = perf_counter()
        yield update_bars if options.progressbar else None


def _format_speed(draw_count: int, seconds: float) -> str:
    if not draw_count:
        return ""
    if not seconds:
        return f">{draw_count / _NUTPIE_CLOCK_RESOLUTION:,.0f} draws/s"
    speed = draw_count / seconds
    if speed < 1:
        return f"{1 / speed:,.1f} s/draw"
    # Two significant digits, because a run can last only a few ticks of nutpie's clock.
    return f"{float(f'{speed:.2g}'):,.{1 if speed < 10 else 0}f} draws/s"

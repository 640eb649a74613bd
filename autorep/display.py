"""Progress bars that work in a terminal, and in a notebook with or without ipywidgets."""

import threading
from typing import Any, cast

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

_NOTEBOOK_REFRESH_SECONDS = 0.25


class _NotebookDisplay:
    """A replacement for Rich's `Live`, which updates one output of the cell in place.

    Without ipywidgets, Rich shows no bar and warns at each refresh. With it, the bar is a widget,
    which a saved notebook may not display.
    """

    def __init__(self, progress: Progress) -> None:
        self.console = progress.console
        self.is_started = False
        self._progress = progress
        self._display_handle: Any = None
        self._lock = threading.Lock()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._refresh_periodically, daemon=True)

    def start(self, refresh: bool = False) -> None:
        from IPython.display import display  # installed in a notebook

        self._display_handle = display(self._render_bundle(), raw=True, display_id=True)
        self.is_started = True
        self._thread.start()

    def refresh(self) -> None:
        with self._lock:
            if self.is_started:
                self._display_handle.update(self._render_bundle(), raw=True)

    def stop(self) -> None:
        self._stop_event.set()
        self.refresh()
        with self._lock:
            self.is_started = False

    def _refresh_periodically(self) -> None:
        while not self._stop_event.wait(_NOTEBOOK_REFRESH_SECONDS):
            self.refresh()

    def _render_bundle(self) -> dict[str, str]:
        # `_repr_mimebundle_` uses the global console, so apply the theme of this one first.
        segments = self.console.render(self._progress.get_renderable())
        text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        text.rstrip()
        return text._repr_mimebundle_(include=(), exclude=())


def adapt_to_notebook(progress: Progress) -> None:
    """Replace the display of ``progress``, which must not have started, if it is in a notebook."""
    if progress.console.is_jupyter:
        progress.live = cast(Live, _NotebookDisplay(progress))


def create_run_progress(*, enabled: bool, use_stderr: bool = False) -> Progress:
    """Return a display for a task that counts completed runs."""
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=use_stderr),
        disable=not enabled,
    )
    adapt_to_notebook(progress)
    return progress

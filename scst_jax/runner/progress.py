"""One progress bar, in a terminal or a notebook."""

import time
from typing import Any, Self

from rich import progress
from rich.console import Console

NOTEBOOK_REFRESH_SECONDS = 0.25


class ProgressBar:
    def __init__(self, title: bool | str, total: int):
        self._title = title if isinstance(title, str) else "training"
        self._in_notebook = bool(title) and Console().is_jupyter
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=24),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[rate]}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True, force_jupyter=False),
            # rich's own live display needs ipywidgets in a notebook. An updated output needs nothing.
            disable=not title or self._in_notebook,
            refresh_per_second=4,
            redirect_stdout=Console().is_terminal,
        )
        self._task = self._bar.add_task(f"{self._title} (compiling)", total=total, rate="")
        self._output: Any = None
        self._done, self._began, self._shown = 0, 0.0, 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        self._show()
        return self

    def __exit__(self, *_: object) -> None:
        self._show()
        if not self._bar.disable:
            self._bar.stop()

    def begin(self) -> None:
        """Compilation is over."""
        self._began = time.perf_counter()
        self._bar.reset(self._task, description=self._title, rate="")

    def advance(self, steps: int) -> None:
        self._done += steps
        rate = self._done / (time.perf_counter() - self._began)
        self._bar.update(self._task, completed=self._done, rate=f"{rate:,.0f} steps/s")
        if time.perf_counter() - self._shown > NOTEBOOK_REFRESH_SECONDS:
            self._show()

    def _show(self) -> None:
        self._shown = time.perf_counter()
        if self._in_notebook:
            from IPython.display import display

            table = self._bar.make_tasks_table(self._bar.tasks)
            if self._output is None:
                self._output = display(table, display_id=True)
            else:
                self._output.update(table)

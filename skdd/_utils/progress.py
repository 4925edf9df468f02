"""Progress bars, their estimate of the remaining time, and notices."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

from tqdm.auto import tqdm

_DELAY_SECONDS = 3
# The least time over which a rate is measured.
_WINDOW_SECONDS = 1.0
# Redirected output gets a line after this many seconds, and then at intervals that double up to the maximum.
_MIN_LINE_SECONDS, _MAX_LINE_SECONDS = 15, 3600

_JOB_BAR: ContextVar["_JobProgressBar | None"] = ContextVar("job_bar", default=None)


class _LineWriter:
    """Writes the first and the last state of a bar to a redirected `stream`, and a few between, each as a line."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._pending_text, self._printed_text = stream, "", ""
        self._due_time, self._interval = 0.0, _MIN_LINE_SECONDS

    def write(self, text: str) -> None:
        # tqdm writes a newline only when it closes the bar.
        self._pending_text = text.strip() or self._pending_text
        if self._pending_text != self._printed_text and (text == "\n" or time.monotonic() >= self._due_time):
            print(self._pending_text, file=self._stream, flush=True)
            self._printed_text, self._due_time = self._pending_text, time.monotonic() + self._interval
            self._interval = min(2 * self._interval, _MAX_LINE_SECONDS)


class ProgressBar(tqdm):
    """A tqdm bar. With ``verbose="auto"`` it appears after a delay. Inside `track_job`, it advances the job's bar."""

    def __init__(
        self, total: int | None, verbose: bool | int | str, description: str, unit: str, done: int = 0, **options: Any
    ) -> None:
        self._job_bar, self._unit = _JOB_BAR.get(), unit
        # Under pythonw and in some services, there is no stream to write to.
        is_shown = bool(verbose) and sys.stderr is not None and self._job_bar is None
        if is_shown and not (sys.stderr.isatty() or "ipykernel" in sys.modules):
            options |= {"file": _LineWriter(sys.stderr), "position": 0}
        super().__init__(
            total=total,
            initial=done,
            desc=description,
            unit=unit,
            unit_scale=unit == "B",
            disable=not is_shown,
            delay=_DELAY_SECONDS if verbose == "auto" else 0,
            mininterval=0.5,
            **options,
        )

    def update(self, n: float | None = 1) -> bool | None:
        if self._job_bar is None:
            return super().update(n)
        self.n += n
        self._job_bar.advance_step(self.n, self.total, self._unit)
        return None


class _JobProgressBar(ProgressBar):
    """The bar of a job whose steps are not known in advance. Each step fills a fraction of what remains."""

    def __init__(self, verbose: bool | int | str, description: str) -> None:
        self.is_silent, self._step_name, self._step_range = not verbose, "", (0.0, 0.0)
        super().__init__(1, verbose, description, "job", bar_format="{l_bar}{bar}| [{elapsed}{postfix}]", miniters=0)

    def begin_step(self, name: str, fraction: float) -> None:
        start = self._step_range[1]
        self._step_name, self._step_range = name, (start, start + fraction * (1 - start))
        self._show(start, name)

    def advance_step(self, count: int, total: int | None, unit: str) -> None:
        start, end = self._step_range
        self._show(
            start + (end - start) * min(1, count / total) if total else start,
            f"{self._step_name}, {unit} {count}/{total or '?'}",
        )

    def _show(self, progress: float, status: str) -> None:
        if not self.disable:
            self.set_postfix_str(status, refresh=False)
            # A step may have several bars in turn.
            self.update(max(0, progress - self.n))


@contextmanager
def track_job(verbose: bool | int | str, description: str) -> Iterator[_JobProgressBar]:
    """Show one bar in place of all that the block creates. With ``verbose=False``, its notices are hidden too."""
    with _JobProgressBar(verbose, description) as bar:
        token = _JOB_BAR.set(bar)
        try:
            yield bar
            bar.begin_step("", 1)
            bar.begin_step("done", 1)
        finally:
            _JOB_BAR.reset(token)


@contextmanager
def hide_progress_bars() -> Iterator[None]:
    """Hide the bars that the block creates, because the caller's own bar covers their work."""
    with track_job(False, "") as bar:
        bar.is_silent = False
        yield


def begin_job_step(name: str, fraction: float) -> None:
    """Name the current job's next step, which is expected to take `fraction` of the remaining time."""
    if (bar := _JOB_BAR.get()) is not None:
        bar.begin_step(name, fraction)


class WeightedProgressBar(ProgressBar):
    """Counts epochs or runs, but takes the time left from their work, which may differ a thousandfold."""

    def __init__(self, total: int, verbose: bool | int | str, description: str, unit: str, done: int = 0) -> None:
        self._start_time = time.monotonic()
        # The time and the work done at the first progress. All before it is mixed with set-up.
        self._first_progress: tuple[float, float] | None = None
        self._end_time: float | None = None
        layout = "{l_bar}{bar}| {n_fmt}/{total_fmt} {unit}s [{elapsed}<{left}{postfix}]"
        super().__init__(total, verbose, description, unit, done, bar_format=layout, miniters=0)

    def advance(self, count: int, done: float, left: float, remaining_setups: float = 0) -> None:
        """Set the counter to `count`, and estimate the remaining time from the amounts of work `done` and `left`."""
        now = time.monotonic()
        first_time, first_done = self._first_progress = self._first_progress or (now, done)
        if now - first_time >= _WINDOW_SECONDS and done > first_done:
            seconds_per_work = (now - first_time) / (done - first_done)
            work_seconds = left * seconds_per_work
            setup_seconds = remaining_setups * max(0, first_time - self._start_time - first_done * seconds_per_work)
            # The first set-up may have started workers too. Where that would matter, the next one is waited for.
            self._end_time = now + work_seconds + setup_seconds if setup_seconds <= work_seconds else None
        self.update(count - self.n)

    @property
    def format_dict(self) -> dict[str, Any]:
        end_time = 0 if self.n == self.total else self._end_time
        left = "?" if end_time is None else self.format_interval(round(max(0, end_time - time.monotonic())))
        return super().format_dict | {"left": left}


def print_notice(text: str) -> None:
    """Print to stderr why work takes longer than expected. It is no warning, since the result is correct."""
    if sys.stderr is not None and not ((job_bar := _JOB_BAR.get()) is not None and job_bar.is_silent):
        tqdm.write(f"skdd: {text}", file=sys.stderr)

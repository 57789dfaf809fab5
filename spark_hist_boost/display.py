"""Showing a fit's progress: a bar for people who watch, and plain lines for a log."""

import logging
import sys
import time
from typing import Any, Self

from tqdm import tqdm

from spark_hist_boost.progress import Progress, logger

_LINES_PER_FIT = 10
_LONGEST_SILENCE_SECONDS = 15
_BAR = "{percentage:3.0f}%|{bar:20}| {desc} [{elapsed}, {remaining} left]"


class _Display(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._earlier_level = logger.level
        logger.addHandler(self)
        logger.setLevel(logging.INFO)

    def close(self) -> None:
        if self in logger.handlers:
            logger.removeHandler(self)
            logger.setLevel(self._earlier_level)
        super().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Lines(_Display):
    def __init__(self) -> None:
        super().__init__()
        self._started = self._last_line = time.monotonic()
        self._first: tuple[float, int] = (self._started, 0)  # when a fit first reported, and what

    def emit(self, record: logging.LogRecord) -> None:
        now, progress = time.monotonic(), getattr(record, "progress", Progress(""))
        if not self._first[1] or progress.done <= self._first[1]:
            self._first = now, progress.done
        if _is_milestone(progress) or now - self._last_line > _LONGEST_SILENCE_SECONDS:
            self._last_line = now
            line = f"[{now - self._started:6.1f} s] {record.getMessage()}"
            print(line + self._time_left(progress, now), flush=True)

    def _time_left(self, progress: Progress, now: float) -> str:
        since, done = self._first
        if not done < progress.done < progress.total:
            return ""
        seconds = (now - since) / (progress.done - done) * (progress.total - progress.done)
        return f", {tqdm.format_interval(seconds)} left"


def _is_milestone(progress: Progress) -> bool:
    step = max(1, progress.total // _LINES_PER_FIT)
    return progress.done % step == 0 or progress.done in (1, progress.total)


class _Bar(_Display):
    _bar: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        progress: Progress | None = getattr(record, "progress", None)
        if progress is None or not progress.total or (self._bar and progress.done < self._bar.n):
            self._finish()
        if progress is None or not progress.total:
            print(record.getMessage(), flush=True)
            return
        if self._bar is None:
            counts = {"total": progress.total, "initial": progress.done}
            self._bar = tqdm(desc=str(progress), file=sys.stdout, bar_format=_BAR, **counts)
        self._bar.set_description_str(str(progress), refresh=False)
        self._bar.update(progress.done - self._bar.n)
        if progress.done == progress.total:
            self._finish()

    def _finish(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def close(self) -> None:
        self._finish()
        super().close()


def showProgress(bar: bool | None = None) -> _Display:
    """Shows every fit from now on; or, in a `with` statement, until its end.

    By default there is a bar in a terminal or a notebook, and plain lines elsewhere.
    """
    for earlier in [handler for handler in logger.handlers if isinstance(handler, _Display)]:
        earlier.close()
    is_watched = sys.stdout.isatty() or "ipykernel" in sys.modules
    return _Bar() if (is_watched if bar is None else bar) else _Lines()

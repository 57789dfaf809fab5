"""What the jobs print."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from spark_hist_boost.progress import Progress, logger

_LINES_PER_FIT = 10
_LONGEST_SILENCE_SECONDS = 15


def say(line: str) -> None:
    print(line, flush=True)


class _ProgressLines(logging.Handler):
    """Plain lines, few enough for a log file."""

    def __init__(self) -> None:
        super().__init__()
        self._started = self._last_line = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        now = time.monotonic()
        progress: Progress | None = getattr(record, "progress", None)
        is_overdue = now - self._last_line > _LONGEST_SILENCE_SECONDS
        if progress is None or is_overdue or _is_milestone(progress):
            self._last_line = now
            say(f"[{now - self._started:6.1f} s] {record.getMessage()}")


def _is_milestone(progress: Progress) -> bool:
    step = max(1, progress.total // _LINES_PER_FIT)
    return progress.done % step == 0 or progress.done in (1, progress.total)


@contextmanager
def showing_progress() -> Iterator[None]:
    handler, level = _ProgressLines(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)

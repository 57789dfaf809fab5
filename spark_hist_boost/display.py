"""Shows a fit's progress through a logging handler: as a bar, or as plain lines for a log."""

import logging
import sys
import time
from typing import Any, Self

from tqdm import tqdm

from spark_hist_boost.progress import Progress, logger

_LINES_PER_FIT = 10
_LONGEST_SILENCE_SECONDS = 15
_BAR = "{percentage:3.0f}%|{bar:20}| {desc} [{elapsed}, {remaining} left]"


def showProgress(bar: bool | None = None) -> "_Display":
    """Show the loss, the validation metrics and the time left of every fit from now on.

    Parameters
    ----------
    bar : bool, optional
        True shows a progress bar, and False about ten plain lines for each fit. The default is a
        bar in a terminal or a notebook, and lines elsewhere.

    Returns
    -------
    context manager
        Use it in a `with` statement, or call its `close()`, to stop showing progress.

    Examples
    --------
    >>> from spark_hist_boost import HistBoostRegressor, showProgress
    >>> rows = spark.range(100).selectExpr("id as x", "2 * id as label")
    >>> with showProgress(bar=False):
    ...     model = HistBoostRegressor(featuresCols=["x"], maxIter=10).fit(rows)
    [... s] reading
    ...
    [... s] training 10/10, loss ...
    """
    for previous in [handler for handler in logger.handlers if isinstance(handler, _Display)]:
        previous.close()
    if bar is None:
        bar = sys.stdout.isatty() or "ipykernel" in sys.modules
    return _Bar() if bar else _Lines()


def _is_trial(progress: Progress) -> bool:
    """An automatic fit may run dozens of short trials, which should not fill the screen."""
    return progress.phase == "tuning" and progress.total > 0


class _Display(logging.Handler):
    """A handler that stays attached to the package's logger until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._previous_level = logger.level
        logger.addHandler(self)
        logger.setLevel(logging.INFO)

    def close(self) -> None:
        if self in logger.handlers:
            logger.removeHandler(self)
            logger.setLevel(self._previous_level)
        super().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Lines(_Display):
    """Prints every tenth of the iterations, any iteration after a long silence, and all else."""

    def __init__(self) -> None:
        super().__init__()
        self._started = self._last_line = time.monotonic()
        # The time left is extrapolated from the current fit's first reported iteration.
        self._first_time, self._first_done = self._started, 0

    def emit(self, record: logging.LogRecord) -> None:
        now, progress = time.monotonic(), getattr(record, "progress", Progress(""))
        done, total = progress.done, progress.total
        if not self._first_done or done <= self._first_done:
            self._first_time, self._first_done = now, done
        is_milestone = done % max(1, total // _LINES_PER_FIT) == 0 or done in (1, total)
        is_milestone &= not _is_trial(progress)
        if is_milestone or now - self._last_line > _LONGEST_SILENCE_SECONDS:
            self._last_line = now
            line = f"[{now - self._started:6.1f} s] {record.getMessage()}"
            if self._first_done < done < total:
                seconds = (now - self._first_time) / (done - self._first_done) * (total - done)
                line += f", {tqdm.format_interval(seconds)} left"
            print(line, flush=True)


class _Bar(_Display):
    """Draws a bar for each fit's iterations, and prints other messages between the bars."""

    _bar: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        progress = getattr(record, "progress", Progress(""))
        if not progress.total:
            self._finish()
            print(record.getMessage(), flush=True)
            return
        if self._bar and progress.done < self._bar.n:  # The fit went back, or another has begun.
            self._finish()
        if self._bar is None:
            counts = {"total": progress.total, "initial": progress.done}
            style: Any = {"bar_format": _BAR, "leave": not _is_trial(progress)}
            self._bar = tqdm(desc=str(progress), file=sys.stdout, **style, **counts)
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

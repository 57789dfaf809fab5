"""The user's function that hears of each iteration of a fit, and may stop it."""

import math
import traceback
from collections.abc import Callable

from spark_hist_boost.progress import Progress

CallbackFunction = Callable[[int, dict[str, float]], object]


class Callback:
    """One fit's calls of the function, if there is one. It stays on the driver.

    After a loss, a learner may report iterations a second time. The function hears of each once.
    """

    def __init__(self, function: CallbackFunction | None = None) -> None:
        self._function = function
        self.heard = 0  # the iterations that the function knows of
        self.last: float = math.inf  # the iteration at which it has stopped the fit

    @property
    def has_stopped(self) -> bool:
        return self.last < math.inf

    def hear(self, progress: Progress) -> None:
        if self._function is None or progress.objective is None or progress.done <= self.heard:
            return
        self.heard = progress.done
        if self._function(progress.done, {"trainingLoss": progress.objective} | progress.metrics):
            self.last = progress.done


def is_from_callback(error: BaseException) -> bool:
    """Return whether the user's function raised this error, which then is not ours to reword."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is Callback.hear.__code__ for frame, _ in frames)

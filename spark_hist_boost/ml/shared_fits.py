"""What `fitMultiple` returns: fits that share their preparation, from any number of threads."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from spark_hist_boost.ml.preparation import Preparation


class SharedFits(Iterator[tuple[int, Any]]):
    """Spark's caches are released after their last fit, after a failure, or with this object."""

    def __init__(
        self,
        keys: Sequence[str],
        prepare: Callable[[int], Preparation],
        fit: Callable[[int, Callable[[], Preparation]], Any],
    ) -> None:
        """Fits with equal keys share a preparation."""
        self._keys, self._prepare, self._fit = keys, prepare, fit
        self._lock, self._started, self._running, self._failed = threading.Lock(), 0, 0, False
        self._unfinished = Counter(keys)
        self._open: dict[str, Preparation] = {}
        weakref.finalize(self, _close_aside, self._open).atexit = False

    def __next__(self) -> tuple[int, Any]:
        with self._lock:
            if self._started == len(self._keys):
                raise StopIteration
            index = self._started
            self._started, self._running = index + 1, self._running + 1
        try:
            return index, self._fit(index, lambda: self._preparation(index))
        except BaseException:
            self._failed = True
            raise
        finally:
            with self._lock:
                self._running -= 1
                self._unfinished[key := self._keys[index]] -= 1
                if not self._unfinished[key] and key in self._open:
                    self._open.pop(key).close()
                if self._failed and not self._running:
                    _close(self._open)

    def _preparation(self, index: int) -> Preparation:
        with self._lock:
            if self._keys[index] not in self._open:
                self._open[self._keys[index]] = self._prepare(index)
            return self._open[self._keys[index]]


def _close(preparations: dict[str, Preparation]) -> None:
    while preparations:
        preparations.popitem()[1].close()


def _close_aside(preparations: dict[str, Preparation]) -> None:
    """The collector may interrupt a thread that is talking to the JVM."""
    if preparations:
        threading.Thread(target=_close, args=(preparations,), daemon=True).start()

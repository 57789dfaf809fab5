"""What `fitMultiple` returns: fits that share their preparation, from any number of threads.

A DataFrame's rows on their way to blocks. Several fits may share the steps.

How a fit went.
"""

import copy
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from spark_hist_boost.collective.loop import FailoverPolicy, Traffic
from spark_hist_boost.data.binning import Bins, find_bins
from spark_hist_boost.data.labels import ClassWeights, LabelMean
from spark_hist_boost.data.stats import DatasetStats, Profiler, StatsCollector
from spark_hist_boost.ml.columns import TrainingInput
from spark_hist_boost.progress import Progress, report
from spark_hist_boost.spark.placement import ExecutionConfig, Placement
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.precompile import precompile, read_while_compiling
from spark_hist_boost.trees.train.settings import TreeSettings


@dataclass(frozen=True)
class TrainingSummary:
    objectiveHistory: list[float]  # the mean training loss, by iteration
    numRows: int
    transports: list[str]  # in order of use
    rounds: int
    bytesMoved: int  # requests, answers and fetches
    bytesToDriver: int  # the part of those that the driver received
    secondsByPhase: dict[str, float]
    totalIterations: int
    metricHistory: dict[str, list[float]] = field(default_factory=dict)  # as the model's
    bestIteration: int | None = None
    converged: bool | None = None  # of logistic regression: whether it reached the optimum


class PhaseClock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        report(Progress(name))
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start

    def summary(
        self, history: list[float], rows: int, traffic: Traffic, *, from_start: bool = True
    ) -> TrainingSummary:
        """`from_start` if the history begins before the first iteration."""
        moved = traffic.transports, traffic.rounds, traffic.bytes_moved, traffic.bytes_to_driver
        return TrainingSummary(
            history, rows, *moved, self.seconds, max(len(history) - from_start, 0)
        )


Step = TypeVar("Step")


class Preparation:
    """Each step is taken once for each distinct set of the things that it depends on."""

    def __init__(self, source: TrainingInput, config: ExecutionConfig, *, shared: bool) -> None:
        self.source, self._shared = source, shared
        self.rows = Placement(source.frame, config, reused=shared)
        self.lock = threading.Lock()  # for whoever takes steps, or passes over the rows
        self._done: dict[Hashable, Any] = {}

    def close(self) -> None:
        self.rows.close()

    def stats(self, labels: type[LabelMean] | type[ClassWeights], max_bins: int) -> DatasetStats:
        schema = self.source.schema
        collector = StatsCollector(schema, labels, Profiler(schema.categorical, max_bins))

        def stats() -> Any:
            if self._done:
                return self.rows.aggregate(collector)
            precompile()
            return self.rows.read(partial(read_while_compiling, self.source.read), collector)

        return collector.conclude(self._once(("survey", max_bins), stats))

    def bins(self, stats: DatasetStats, settings: TreeSettings, outputs: int) -> Bins:
        cells = stats.entries * stats.all_rows // stats.rows * outputs
        self._once("sized", lambda: self.rows.size_for(cells))
        limits = settings.max_bins, settings.min_instances_per_node, settings.category_smoothing
        schema, exact = self.source.schema, settings.exact
        return self._once(
            ("bins", *limits, exact),
            lambda: find_bins(self.rows, stats, schema, *limits, exact=exact),
        )

    def failover(self, learner: TreeLearner, bins: Bins, settings: TreeSettings) -> FailoverPolicy:
        """Other limits often give the same bins, and so the same blocks."""
        dealing = self._shared or learner.needs_shuffle
        content = bins.digest() if self._shared else ""
        pristine = self._once(
            ("blocks", content, settings.by_column, settings.votes),
            lambda: self.rows.failover(
                learner.to_blocks,
                learner.shard_bytes,
                needs_shuffle=dealing,
                workers_matter=settings.votes,
            ),
        )
        return copy.copy(pristine)  # a route remembers its fit's losses

    def _once(self, key: Hashable, take: Callable[[], Step]) -> Step:
        if key not in self._done:
            self._done[key] = take()
        return self._done[key]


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

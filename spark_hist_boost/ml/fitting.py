"""The pipeline that every fit runs: read the rows, size the work, place the blocks, and train.

`run_fit` is the pipeline. Trees, logistic regression and the parameter server each supply a
`Trainer` with their own part of each stage. `TrainingRows` holds the rows on Spark, and remembers
what has been computed from them, so that the fits of a param grid can share it.
"""

import copy
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from pyspark.sql import DataFrame

from spark_hist_boost.collective.loop import FailoverPolicy, Traffic
from spark_hist_boost.data.dataset import Finish, SharedSummariser, Split, Summariser, Summary
from spark_hist_boost.progress import Progress, report
from spark_hist_boost.spark.placement import ExecutionConfig, Placement

Result = TypeVar("Result")


def run_fit(trainer: "Trainer", rows: "TrainingRows") -> "TrainingSummary":
    """Train on the rows, and return the summary. The trainer keeps what was learned."""
    clock, failover = _PhaseClock(), None
    with rows.lock:  # Fits that share the rows prepare in turn, and then train side by side.
        clock.enter("reading")
        cells = trainer.read(rows)
        if cells is not None and trainer.needs_trials():
            clock.enter("tuning")
            rows.size_for(cells)
            with rows.trials():
                trainer.run_trials(rows)
        clock.enter(trainer.placing_phase)
        if cells is not None:
            rows.size_for(cells)
            failover = rows.place(trainer.plan_blocks(rows))
    clock.enter("training")
    traffic = Traffic() if failover is None else trainer.train(failover)
    return TrainingSummary(
        transports=traffic.transports,
        rounds=traffic.rounds,
        bytesMoved=traffic.bytes_moved,
        bytesToDriver=traffic.bytes_to_driver,
        secondsByPhase=clock.stop(),
        **trainer.summary_fields(),
    )


class Trainer(ABC):
    """One algorithm's part in one fit. `run_fit` calls each method once, in this order."""

    placing_phase = "training"  # The time until the blocks are placed counts under this name.

    @abstractmethod
    def read(self, rows: "TrainingRows") -> int | None:
        """Collect the rows' statistics, and validate the data and the params against them.

        Return the work of one pass in cells (stored values times outputs), or None if there is
        nothing to learn.
        """

    def needs_trials(self) -> bool:
        """Return whether settings are still to be chosen, by `run_trials`."""
        return False

    def run_trials(self, rows: "TrainingRows") -> None:
        raise NotImplementedError

    @abstractmethod
    def plan_blocks(self, rows: "TrainingRows") -> "BlockPlan":
        """Set up the learner, and return how the rows become the blocks that it trains on."""

    @abstractmethod
    def train(self, failover: FailoverPolicy) -> Traffic:
        """Run the learner to its end, over the transports that `failover` opens."""

    @abstractmethod
    def summary_fields(self) -> dict[str, Any]:
        """Return the fields of `TrainingSummary` that only the algorithm knows."""


class BlockPlan(NamedTuple):
    """How rows become blocks, and what the blocks need from their placement."""

    to_blocks: Callable[[Any], Iterable]  # from one chunk of rows
    shard_bytes: int  # the memory of all shards together
    needs_shuffle: bool  # whether rows must be hash-partitioned by their content
    workers_matter: bool  # whether the number of workers changes the model beyond rounding
    key: Hashable = None  # equal for fits whose `to_blocks` give the same blocks
    mappable: bool = False  # whether a shard is laid out piece by piece, and so may exceed memory
    is_compact: bool = False  # whether a copy of the blocks costs little beside the training


class TrainingRows:
    """A DataFrame's rows, as a `Dataset` that is read on first use and cached until `close`.

    `read` converts a partition's Arrow batches to chunks. If the rows are `shared` by several fits,
    they stay cached beside their blocks.
    """

    def __init__(
        self, frame: DataFrame, read: Callable, config: ExecutionConfig, *, shared: bool = False
    ) -> None:
        self.placement = Placement(frame, config, reused=shared)
        self.shared = shared
        self.lock = threading.Lock()  # Hold it to call anything but `close`.
        self._read, self._is_read = read, False
        self._results: dict[Hashable, Any] = {}
        self._trial_policies: dict[Hashable, Any] | None = None

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        """Summarise all rows. The first pass also reads and caches them, in the same Spark job."""
        if self._is_read:
            return self.placement.aggregate(summariser)
        summary = self.placement.read(self._read, summariser)
        self._is_read = True
        return summary

    def in_shares(self, summariser: SharedSummariser) -> list:
        return self.placement.in_shares(summariser)

    def regroup(self, split: Split, finish: Finish) -> None:
        self.placement.regroup(split, finish)

    @contextmanager
    def trials(self) -> Iterator[None]:
        """Within this, `place` keeps the rows. The blocks that it makes are released at the end."""
        self.placement.begin_trials()
        self._trial_policies = {}
        try:
            yield
        finally:
            self._trial_policies = None
        self.placement.end_trials()

    def once(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Return `compute()`, or the result that an earlier fit computed under the same key."""
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    def size_for(self, cells: int) -> None:
        """Choose between the driver and the executors. Small data is collected to the driver."""
        self.once("size", lambda: self.placement.size_for(cells))

    def place(self, plan: BlockPlan) -> FailoverPolicy:
        """Put the blocks where the workers will be, and return the policy that opens transports."""
        key = "blocks", plan.key, plan.needs_shuffle, plan.workers_matter
        policies = self._results if self._trial_policies is None else self._trial_policies
        if key not in policies:
            policies[key] = self.placement.failover(
                plan.to_blocks,
                plan.shard_bytes,
                needs_shuffle=plan.needs_shuffle,
                workers_matter=plan.workers_matter,
                mappable=plan.mappable,
                is_compact=plan.is_compact,
                is_trial=self._trial_policies is not None,
            )
        return copy.copy(policies[key])  # A policy counts its failures, so each fit needs its own.

    def close(self) -> None:
        self._results.clear()  # They refer back to this object, and may hold blocks.
        self.placement.close()


@dataclass(frozen=True)
class TrainingSummary:
    """How a fit went: what `model.summary` and `ParameterServer.run` return.

    Attributes
    ----------
    objectiveHistory : list of float
        The mean training loss after each iteration. For trees and L-BFGS, the first entry is the
        loss before the first iteration.
    numRows : int
        The number of training rows, without validation rows and rows of weight 0.
    transports : list of str
        The values of `execution` that the fit ran under, in order of use.
    rounds : int
        The number of requests that the workers answered.
    bytesMoved, bytesToDriver : int
        The bytes of all requests, answers and fetches, and the part that the driver received.
    secondsByPhase : dict of str to float
        The time spent "reading", "tuning" (automatic mode only), "binning" (trees only) and
        "training".
    totalIterations : int
        The number of iterations, or of passes over the rows.
    metricHistory : dict of str to list of float
        Each validation metric before any tree, and then after each iteration.
    bestIteration : int or None
        The number of iterations after which the first validation metric was best.
    converged : bool or None
        Whether logistic regression reached its optimum. It is None for the other algorithms.

    Examples
    --------
    >>> from spark_hist_boost import HistBoostRegressor
    >>> rows = spark.range(100).selectExpr("id as x", "2 * id as label")
    >>> summary = HistBoostRegressor(featuresCols=["x"], maxIter=3).fit(rows).summary
    >>> summary.numRows, summary.totalIterations, list(summary.secondsByPhase)
    (100, 3, ['reading', 'binning', 'training'])
    """

    objectiveHistory: list[float]
    numRows: int
    transports: list[str]
    rounds: int
    bytesMoved: int
    bytesToDriver: int
    secondsByPhase: dict[str, float]
    totalIterations: int
    metricHistory: dict[str, list[float]] = field(default_factory=dict)
    bestIteration: int | None = None
    converged: bool | None = None


class _PhaseClock:
    """Announces and times the phases of a fit. A phase lasts until the next one begins."""

    def __init__(self) -> None:
        self._starts: dict[str, float] = {}

    def enter(self, phase: str) -> None:
        if phase not in self._starts:
            report(Progress(phase))
            self._starts[phase] = time.perf_counter()

    def stop(self) -> dict[str, float]:
        """Return the seconds of each phase."""
        times = [*self._starts.values(), time.perf_counter()]
        return {phase: times[n + 1] - times[n] for n, phase in enumerate(self._starts)}

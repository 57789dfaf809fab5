"""A session with its own SparkContext: it has `broadcast`, `treeAggregate` and a scheduler."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from spark_hist_boost.cluster.engine import Engine, Shared
from spark_hist_boost.cluster.merging import Merge, merge_present
from spark_hist_boost.cluster.settings import ClusterSettings, task_slots
from spark_hist_boost.cluster.tasks import shorten_collections, this_task

_DESCRIPTION = "spark.job.description"


class ClassicEngine(Engine):
    def __init__(self, spark: SparkSession, depth: int) -> None:
        super().__init__(spark, depth)
        self._context, self.settings = spark.sparkContext, ClusterSettings.of(spark)

    def slots(self) -> int:
        return task_slots(self.spark)

    def share(self, value: object) -> Shared:
        return self._context.broadcast(value)

    def partitions_of(self, frame: DataFrame) -> int:
        return frame.rdd.getNumPartitions()

    def tree_aggregate(self, cells: DataFrame, merge: Merge, partitions: int) -> Any:
        def fold(total: _InOrder, row: Any) -> _InOrder:
            shorten_collections()
            return total.joined(_InOrder(merge, {this_task().partitionId(): pickle.loads(row[0])}))

        zero = _InOrder(merge, {})
        return cells.rdd.treeAggregate(zero, fold, _InOrder.joined, self._depth).merged()

    @contextmanager
    def _labelled(self, tag: str, description: str) -> Iterator[None]:
        users = self._context.getLocalProperty(_DESCRIPTION)
        self._context.setJobDescription(f"{users} | {description}" if users else description)
        self._context.addJobTag(tag)
        try:
            yield
        finally:
            if not self.is_stopped:
                self._context.removeJobTag(tag)
                self._context.setLocalProperty(_DESCRIPTION, users)  # type: ignore[arg-type]

    def _cancel(self, tag: str) -> None:
        self._context.cancelJobsWithTag(tag)


@dataclass(frozen=True)
class _InOrder:
    """`treeAggregate` fixes which chunks meet in a task, but not their order, which float sums
    depend on. So they are only gathered, and merged in order when they leave the task.
    """

    merge: Merge
    by_partition: dict[int, Any]

    def joined(self, other: "_InOrder") -> "_InOrder":
        return _InOrder(self.merge, self.by_partition | other.by_partition)

    def merged(self) -> Any:
        chunks = (self.by_partition.pop(partition) for partition in sorted(self.by_partition))
        return reduce(partial(merge_present, self.merge), chunks, None)

    def __reduce__(self) -> tuple:
        if len(self.by_partition) > 1:
            first = min(self.by_partition)
            self.by_partition[first] = self.merged()
        return _InOrder, (self.merge, self.by_partition)

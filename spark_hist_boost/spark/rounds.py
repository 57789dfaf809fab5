"""A Spark job that runs again and again, each time with a new broadcast value.

It is a pandas UDF over a DataFrame, and a merge of the one pickle that each partition yields. In a
classic session the merge is `treeAggregate`. Planning that query costs more than running it, so it
is planned once, and only its broadcast is exchanged. Spark Connect has neither broadcasts nor RDDs,
so there each run is a new query, with the value in its closure.
"""

import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import pyspark
from pyspark.sql import DataFrame

from spark_hist_boost.spark.compat import is_connect, is_stopped
from spark_hist_boost.spark.dataset import CELL
from spark_hist_boost.spark.session import JobRunner, Merge, merge_present, pack_tightly
from spark_hist_boost.spark.tasks import begin_task, this_task


@dataclass
class RepeatedJob:
    """`udf` takes the value and a partition's pandas frames. It yields a frame with one `CELL`."""

    runner: JobRunner
    frame: DataFrame
    partitions: int
    udf: Callable[[Any, Iterator], Iterator]
    merge: Merge

    def __call__(self, value: object) -> Any:
        """Run the job, and return the merged pickles."""
        run = self._as_new_query if is_connect(self.runner.spark) else self._as_planned
        return self.runner.run(partial(run, value))

    def _as_new_query(self, value: object) -> Any:
        return self.runner.merge_cells(self._query(lambda: value), self.merge, self.partitions)

    def _as_planned(self, value: object) -> Any:
        rows, broadcasts = self._plan
        shared, zero = self.runner.broadcast(value), _PendingMerge(self.merge, {})
        broadcasts.add(shared._jbroadcast)
        try:
            depth = self.runner.merge_depth
            return rows.treeAggregate(zero, _PendingMerge.add, _PendingMerge.union, depth).merged()
        finally:
            if not is_stopped(self.runner.spark):
                broadcasts.remove(shared._jbroadcast)
                shared.destroy()

    @cached_property
    def _plan(self) -> tuple[Any, Any]:
        """The query's RDD, and the JVM's list of the broadcasts that its UDF gets in each job."""
        query = self._query(_newest_broadcast)
        udf = query._jdf.queryExecution().analyzed().expressions().head()
        return query.rdd.mapPartitions(begin_task), udf.func().broadcastVars()

    def _query(self, value: Callable[[], Any]) -> DataFrame:
        udf = self.udf
        return self.frame.mapInPandas(lambda rows: udf(value(), begin_task(rows)), f"{CELL} binary")


def _newest_broadcast() -> Any:
    """Return the value of the last made of this task's broadcasts, which a worker holds by id."""
    held = sys.modules[pyspark.Broadcast.__module__]._broadcastRegistry
    return held[max(held)].value


@dataclass(frozen=True)
class _PendingMerge:
    """Partitions' pickles, which are merged in order only when several are to leave a task.

    `treeAggregate` fixes which values meet in a task, but not in which order.
    """

    merge: Merge
    by_partition: dict[int, bytes]

    def add(self, row: Any) -> "_PendingMerge":
        return self.union(_PendingMerge(self.merge, {this_task().partitionId(): row[CELL]}))

    def union(self, other: "_PendingMerge") -> "_PendingMerge":
        return _PendingMerge(self.merge, self.by_partition | other.by_partition)

    def merged(self) -> Any:
        pickles = (self.by_partition.pop(partition) for partition in sorted(self.by_partition))
        return reduce(partial(merge_present, self.merge), map(pickle.loads, pickles), None)

    def __reduce__(self) -> tuple:
        if len(self.by_partition) > 1:
            first = min(self.by_partition)
            self.by_partition[first] = pack_tightly(self.merged())
        return _PendingMerge, (self.merge, self.by_partition)

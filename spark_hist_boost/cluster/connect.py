"""A Spark Connect session. Values travel in closures, and are merged by DataFrame operations."""

import math
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from spark_hist_boost.cluster.dataset import CELL, merge_present, pack
from spark_hist_boost.cluster.engine import Engine, Shared
from spark_hist_boost.cluster.settings import ClusterSettings
from spark_hist_boost.cluster.versions import VERSION
from spark_hist_boost.errors import InputError

_PLACE = "place"
_LEAST_FAN_IN = 8  # up to this many cells go straight to the client
_PARTITIONS_A_SLOT = 4  # a guess, before the rows are read: a client cannot ask


class _InClosure(NamedTuple):
    value: Any

    def destroy(self) -> None:
        pass


class ConnectEngine(Engine):
    def __init__(self, spark: SparkSession, depth: int) -> None:
        if VERSION < (4, 0):
            raise InputError("Spark Connect needs PySpark 4. Upgrade, or use a classic session.")
        super().__init__(spark, depth)
        self.settings = ClusterSettings.of_connect(spark)

    def slots(self) -> int:
        return self._default_parallelism

    @cached_property
    def _default_parallelism(self) -> int:
        """The nearest thing to the slots that a client can learn."""
        return self.spark.range(100_000).select(sql.spark_partition_id()).distinct().count()

    def share(self, value: object) -> Shared:
        return _InClosure(value)

    def merge(self, cells: DataFrame, merge: Callable[[Any, Any], Any], partitions: int) -> Any:
        def merge_group(table: pa.Table) -> pa.Table:
            merged = pa.array([pack(_in_order(merge, table))], pa.binary())
            return pa.table({CELL: merged, _PLACE: table[_PLACE][:1]})

        placed = cells.toDF(CELL).withColumn(_PLACE, sql.spark_partition_id())
        partitions = partitions or _PARTITIONS_A_SLOT * self.usable_slots()
        fan_in = span = max(math.ceil(partitions ** (1 / self._depth)), _LEAST_FAN_IN)
        while span < partitions:
            groups = placed.groupBy(sql.floor(sql.col(_PLACE) / span))
            placed = groups.applyInArrow(merge_group, f"{CELL} binary, {_PLACE} int")
            span *= fan_in
        return _in_order(merge, placed.toArrow())

    @contextmanager
    def _labelled(self, tag: str, description: str) -> Iterator[None]:
        """Connect describes its jobs itself, but the UI shows their tags."""
        tags = tag, description.replace(",", "")
        for each in tags:
            self.spark.addTag(each)
        try:
            yield
        finally:
            for each in tags:
                self.spark.removeTag(each)

    def _cancel(self, tag: str) -> None:
        self.spark.interruptTag(tag)


def _in_order(merge: Callable[[Any, Any], Any], table: pa.Table) -> Any:
    cells = (pickle.loads(cell.as_buffer()) for cell in table.sort_by(_PLACE)[CELL])
    return reduce(partial(merge_present, merge), cells, None)

"""Merges a pickle from each partition, by DataFrame operations and in the partitions' order.

`treeAggregate` would do the same, but Spark Connect lacks it. And Spark gives RDDs Python workers
of their own, which a session's first fit would have to start and import everything into.
"""

import math
import pickle
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from spark_hist_boost.cluster.versions import to_arrow

Merge = Callable[[Any, Any], Any]

_CELL, _PLACE = "cell", "place"
_LEAST_FAN_IN = 8  # up to this many cells go straight to the driver


def pack(chunk: object) -> bytes:
    return pickle.dumps(chunk, pickle.HIGHEST_PROTOCOL)


def merge_present(merge: Merge, first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    return merge(first, second)


def merge_cells(cells: DataFrame, merge: Merge, partitions: int, depth: int) -> Any:
    """`cells` has one column, and at most one row a partition. None if it has no row."""
    placed = cells.toDF(_CELL).withColumn(_PLACE, sql.spark_partition_id())
    fan_in = span = max(math.ceil(partitions ** (1 / depth)), _LEAST_FAN_IN)
    while span < partitions:
        groups = placed.repartition(math.ceil(partitions / span), sql.floor(sql.col(_PLACE) / span))
        merge_groups = partial(_merge_groups, merge, span)
        placed = groups.mapInArrow(merge_groups, f"{_CELL} binary, {_PLACE} int")
        span *= fan_in
    return _in_order(merge, to_arrow(placed))


def _merge_groups(merge: Merge, span: int, batches: Iterator) -> Iterator[pa.RecordBatch]:
    if held := list(batches):
        table = pa.Table.from_batches(held)
        groups = table[_PLACE].to_numpy() // span
        for group in np.unique(groups).tolist():
            merged = pack(_in_order(merge, table.filter(groups == group)))
            yield pa.record_batch({_CELL: [merged], _PLACE: pa.array([group * span], pa.int32())})


def _in_order(merge: Merge, table: pa.Table) -> Any:
    cells = (pickle.loads(cell.as_buffer()) for cell in table.sort_by(_PLACE)[_CELL])
    return reduce(partial(merge_present, merge), cells, None)

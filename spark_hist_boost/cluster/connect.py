"""A Spark Connect session. It has no broadcast, so values travel in closures."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from spark_hist_boost.cluster.engine import Engine, Shared
from spark_hist_boost.cluster.settings import ClusterSettings
from spark_hist_boost.cluster.versions import VERSION
from spark_hist_boost.errors import InputError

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

    def partitions_of(self, frame: DataFrame) -> int:
        return _PARTITIONS_A_SLOT * self.usable_slots()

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

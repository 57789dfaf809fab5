"""Comparing a DataFrame's features with those of training.

Each partition converts its rows as `transform` would, and counts them (`serving/drift.py`). Only
the counts reach the driver.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import pandas as pd
import pyarrow as pa
from pyspark.accumulators import AccumulatorParam
from pyspark.sql import DataFrame, SparkSession

from spark_hist_boost.data.dataset import summary_of
from spark_hist_boost.data.packs import Packs, unpacked
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import FeatureColumns, require_spark
from spark_hist_boost.ml.params import ColumnParams
from spark_hist_boost.ml.scoring.transform import Watch
from spark_hist_boost.serving.conversion import Conversion, FeatureReader
from spark_hist_boost.serving.drift import DriftCounter
from spark_hist_boost.spark.batches import in_bounded_batches
from spark_hist_boost.spark.failures import blaming_input
from spark_hist_boost.spark.session import merge_present, pack, runner_for


class DriftChecks:
    """A fitted model that can tell how far new rows are from those of training."""

    _reader: FeatureReader
    _watch: Watch | None = None  # `transform` shows it the features that it scores

    def check(self, dataset: DataFrame) -> pd.DataFrame:
        """Compare each feature with what it held in training, in one pass over the rows.

        Parameters
        ----------
        dataset : pyspark.sql.DataFrame
            Rows with the model's feature columns, as `transform` takes them.

        Returns
        -------
        pandas.DataFrame
            A row for each `feature`, with its `featureName`. `missing`, `unknown` and `outOfRange`
            are shares of the rows, and `min` and `max` are a number's or a time's extremes.
            `trainingMissing`, `trainingUnknown`, `trainingMin` and `trainingMax` are those of the
            training rows. A category is unknown if training did not have it, or if the model takes
            it as missing. The slots of a vector after its first 2,048 share one row. What an
            imported model cannot know is NaN.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(100).selectExpr("id as x", "string(id % 2) as kind", "id as label")
        >>> model = HistBoostRegressor(featuresCols=["x", "kind"], maxIter=3).fit(rows)
        >>> later = spark.range(100).selectExpr("id + 20 as x", "string(id % 4) as kind")
        >>> model.check(later)[["featureName", "unknown", "outOfRange", "max", "trainingMax"]]
          featureName  unknown  outOfRange    max  trainingMax
        0           x      0.0         0.2  119.0         99.0
        1        kind      0.5         0.0    NaN          NaN
        """
        require_spark(dataset, "check", ", or use the check of a scorer from serving.load")
        if dataset.isStreaming:
            raise InputError("check needs rows that end. Call it on each batch, in foreachBatch.")
        features = FeatureColumns.of(dataset, cast(ColumnParams, self), scoring=True)
        conversion = self._reader.conversion(features.inputs)
        counter, columns = DriftCounter.of(self._reader), [*features.packed(), *features.alone()]
        rows = dataset.select([column.alias(f"f{index}") for index, column in enumerate(columns)])
        with runner_for(dataset.sparkSession) as runner, blaming_input("Cannot check the rows"):
            task = runner.ship(partial(_count_batches, counter, conversion, features.packs))
            rows = in_bounded_batches(runner.in_few_partitions(rows))
            cells = rows.mapInArrow(task, "counts binary")
            return counter.table(runner.merge_cells(cells, counter.merge, partitions=0))

    def _check_while_scoring(self, spark: SparkSession) -> Callable[[], pd.DataFrame]:
        """Count the rows that `transform` scores from now on, which saves `check` its pass.

        The returned function gives the table of those that a job has scored. It needs a classic
        session. Rows that Spark scores twice count twice, which leaves the shares as they are.
        """
        counter = DriftCounter.of(self._reader)
        total = spark.sparkContext.accumulator(None, _AddCounts())
        self._watch = lambda features: total.add(counter.summarise(features))
        return lambda: counter.table(total.value)


class _AddCounts(AccumulatorParam):
    """How Spark's accumulator adds `DriftCounts`. None stands for no rows."""

    def zero(self, value: Any) -> None:
        return None

    def addInPlace(self, value1: Any, value2: Any) -> Any:
        return merge_present(operator.add, value1, value2)


def _count_batches(
    counter: DriftCounter, conversion: Conversion, packs: Packs, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    chunks = (conversion.read(unpacked(batch.columns, packs)) for batch in batches if len(batch))
    yield pa.record_batch({"counts": [pack(summary_of(chunks, counter))]})

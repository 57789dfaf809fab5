"""Comparing a DataFrame's features with those of training.

Each partition converts its rows as `transform` would, and counts them (`serving/drift.py`). Only
the counts reach the driver.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, cast

import pandas as pd
import pyarrow as pa
from pyspark.accumulators import AccumulatorParam
from pyspark.sql import DataFrame, SparkSession

from spark_hist_boost.data.features import Features
from spark_hist_boost.data.packs import Packs, unpacked
from spark_hist_boost.ml.columns import FeatureColumns, require_batch
from spark_hist_boost.ml.params import ColumnParams
from spark_hist_boost.ml.scoring.passes import running, summarise
from spark_hist_boost.ml.scoring.transform import Watch
from spark_hist_boost.serving.conversion import Conversion, FeatureReader
from spark_hist_boost.serving.drift import DriftCounter
from spark_hist_boost.spark.batches import in_bounded_batches
from spark_hist_boost.spark.session import merge_present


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
        require_batch(dataset, "check", ", or use the check of a scorer from serving.load")
        features = FeatureColumns.of(dataset, cast(ColumnParams, self), scoring=True)
        read = partial(_features, self._reader.conversion(features.inputs), features.packs)
        counter, rows = DriftCounter.of(self._reader), dataset.select(features.numbered())
        with running(dataset, "Cannot check the rows") as runner:
            rows = in_bounded_batches(runner.in_few_partitions(rows))
            return counter.table(summarise(runner, rows, read, counter))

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


def _features(
    conversion: Conversion, packs: Packs, batches: Iterable[pa.RecordBatch]
) -> Iterator[Features]:
    return (conversion.read(unpacked(batch.columns, packs)) for batch in batches if len(batch))

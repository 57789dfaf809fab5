"""The params that all estimators share."""

from dataclasses import replace

from pyspark.ml.param.shared import HasWeightCol

from spark_hist_boost.cluster.wishes import Wishes
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml import checks
from spark_hist_boost.ml.stage_params import StageParams, setting


class ColumnParams(StageParams, HasWeightCol):  # OneVsRest passes weights only to a HasWeightCol
    featuresCol = setting(
        "features", checks.text, "column of vectors or numeric arrays", scoring=True
    )
    featuresCols = setting(
        None,
        checks.column_names,
        "columns of numbers, booleans, strings, times, arrays or vectors, in place of featuresCol",
        scoring=True,
    )
    labelCol = setting("label", checks.text, "column of labels")
    weightCol = setting(None, checks.text, "column of row weights; rows of weight 0 are left out")
    offsetCol = setting(
        None,
        checks.text,
        "column that is added to the score; not for more than two classes",
        scoring=True,
    )
    predictionCol = setting(
        "prediction", checks.text, "output column; empty for none", scoring=True
    )


class ClassParams(StageParams):
    rawPredictionCol = setting(
        "rawPrediction", checks.text, "output column of margins; empty for none", scoring=True
    )
    probabilityCol = setting(
        "probability", checks.text, "output column of probabilities; empty for none", scoring=True
    )
    predictedLabelCol = setting(
        "", checks.text, "output column of labels as written; empty for none", scoring=True
    )
    thresholds = setting(
        None,
        checks.thresholds,
        "one for each class: the class with the greatest probability / threshold is predicted",
        scoring=True,
    )

    def _thresholds(self, classes: int, trained: list[int]) -> list[float] | None:
        thresholds = self._value("thresholds")
        if thresholds is not None and len(thresholds) != classes:
            raise InputError(f"thresholds has {len(thresholds)} values, for {classes} classes.")
        return thresholds


class ExecutionParams(StageParams):
    execution = setting(
        "auto",
        checks.one_of("auto", "jobs", "resident", "driver"),
        "how rounds are carried: auto, jobs, resident or driver",
    )
    numWorkers = setting(
        None, checks.whole(1, 100_000), "shards to train on; by default chosen from rows and slots"
    )
    aggregationDepth = setting(2, checks.whole(1), "depth of treeAggregate")

    def _wishes(self) -> Wishes:
        given = map(self._value, ("execution", "numWorkers", "aggregationDepth"))
        return replace(Wishes(*given), on_gpus=self._value("device") == "cuda")


class CheckpointParams(StageParams):
    checkpointDir = setting(
        None, checks.path, "folder on Spark's file systems, from which a killed fit goes on"
    )
    checkpointInterval = setting(10, checks.interval, "iterations between checkpoints; -1: none")

"""From a saved folder to a scorer: find our model among its stages, and join those before it."""

import os
from dataclasses import replace

from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.linear_model import LinearModel
from spark_hist_boost.serving.models import Model, TreeModel
from spark_hist_boost.serving.saved import find_stages, reading_stage
from spark_hist_boost.serving.scorer import Scorer
from spark_hist_boost.serving.stages import STAGES, Pipeline, Step

# This is by the class that a saved stage names. Nothing is imported by that name.
MODELS: dict[str, type[Model]] = {
    "spark_hist_boost.FetchPushLogisticRegressionModel": LinearModel,
    "spark_hist_boost.HistBoostClassificationModel": TreeModel,
    "spark_hist_boost.HistBoostRankingModel": TreeModel,
    "spark_hist_boost.HistBoostRegressionModel": TreeModel,
    "spark_hist_boost.HistBoostSurvivalModel": TreeModel,
}


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Scorer:
    """Load a saved model from this machine's files, without PySpark or Java.

    Parameters
    ----------
    path : str or path-like
        The folder of a model, of a tuner's model or of a `PipelineModel`, such as the train job's
        `model`. A pipeline may have `StringIndexer`, `OneHotEncoder` and `VectorAssembler` stages
        before the model.
    threads : int, optional
        The most threads that one large batch uses. The default is one for each CPU.

    Returns
    -------
    Scorer
        It has the params that the model was saved with, and several threads may share it.

    Raises
    ------
    InputError
        If the folder holds anything else, is damaged, or has a newer format.

    Examples
    --------
    >>> from spark_hist_boost import HistBoostRegressor, serving
    >>> rows = spark.range(100).selectExpr("id as x", "if(id < 50, 0, 10) as label")
    >>> HistBoostRegressor(featuresCols=["x"], maxIter=1, stepSize=1).fit(rows).save("steps")
    >>> serving.load("steps").score({"x": 80})
    {'prediction': array([10.])}
    """
    if threads is not None and not (isinstance(threads, int) and threads >= 1):
        raise InputError(f"threads must be a whole number from 1, or None, not {threads!r}.")
    if not (stages := find_stages(path)):
        raise InputError(f"{path} is a pipeline without stages.")
    *before, last = stages
    if last.class_name not in MODELS:
        raise InputError(
            f"{path} {'ends in' if before else 'holds'} a {last.class_name}, not a fitted model "
            "of spark-hist-boost. Use transform in Spark, or save the stages up to that model."
        )
    steps: list[Step] = []
    for stage in before:
        if stage.class_name not in STAGES:
            raise InputError(
                f"{path} has a {stage.class_name} stage, which only Spark can apply. Before the "
                "model, serving takes StringIndexer, OneHotEncoder and VectorAssembler."
            )
        with reading_stage(stage.folder):
            steps += STAGES[stage.class_name](stage)
    with reading_stage(last.folder):
        scorer = MODELS[last.class_name].from_state(*last.unpack()).scorer(last.params)
    pipeline = Pipeline.of(steps, scorer.local_reader) if steps else None
    return replace(scorer, pipeline=pipeline, threads=threads)

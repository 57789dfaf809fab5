"""The estimator that the options ask for, and fitting it."""

from collections.abc import Sequence
from typing import Any

from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.cli.preparing import Prepared
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.classification import HistBoostClassifier
from spark_hist_boost.ml.evaluation import HistBoostEvaluator
from spark_hist_boost.ml.logistic import FetchPushLogisticRegression
from spark_hist_boost.ml.ranking import HistBoostRanker
from spark_hist_boost.ml.regression import HistBoostRegressor

_TREES = {
    "classification": HistBoostClassifier,
    "regression": HistBoostRegressor,
    "ranking": HistBoostRanker,
}
_OUTPUT_PARAMS = (
    "predictionCol",
    "rawPredictionCol",
    "probabilityCol",
    "predictedLabelCol",
    "leafCol",
    "contributionCol",
)
_READ_BY_METRICS = ("labelCol", "weightCol", "predictionCol", "probabilityCol", "groupCol")
_LOSS_SHAPES = ("alpha", "huberDelta", "variancePower")


def check_params(options: TrainOptions) -> None:
    """Before any data is read, so some estimator for a task that the labels could make must do."""
    errors = []
    for task in [options.task] if options.task else ["classification", "regression"]:
        try:
            _with_grid(_estimator_class(options.algorithm, task)(**options.set), options.grid)
            return
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _estimator_class(algorithm: str, task: str) -> Any:
    if algorithm == "logistic" and task != "classification":
        raise InputError(f"--algorithm logistic predicts classes, but the task is {task}")
    return FetchPushLogisticRegression if algorithm == "logistic" else _TREES[task]


def make_estimator(data: Prepared) -> Any:
    kind = _estimator_class(data.options.algorithm, data.task.name)
    params = data.column_params | data.options.set
    if marks := data.column_params.get("validationIndicatorCol"):
        params["validationIndicatorCol"] = marks
    estimator = kind(**params)
    taken = {name.lower() for name in data.train.columns}
    for param, name in param_values(estimator, _OUTPUT_PARAMS).items():
        if name.lower() in taken:
            raise InputError(
                f"the data has a column {name!r}, where the model writes its output: "
                f"pass --set {param}=ANOTHER_NAME"
            )
        if not name and param in _READ_BY_METRICS:
            raise InputError(f"{param} cannot be empty: the test metrics read that column")
    return estimator


def param_values(stage: Any, names: Sequence[str] | None = None) -> dict[str, Any]:
    names = [param.name for param in stage.params] if names is None else names
    defined = (name for name in names if stage.hasParam(name) and stage.isDefined(name))
    return {name: stage.getOrDefault(name) for name in defined}


def make_evaluator(stage: Any, metric: str) -> HistBoostEvaluator:
    params = param_values(stage, [*_READ_BY_METRICS, *_LOSS_SHAPES])
    return HistBoostEvaluator(metricName=metric, **params)


def metric_names(stage: Any, data: Prepared) -> list[str]:
    """Those that were asked for, that of the loss, and the task's usual ones."""
    asked, loss = (param_values(stage).get(name) for name in ("metricName", "lossType"))
    of_loss = {"squared": [], "absolute": ["mae"], "logistic": [], None: []}.get(loss, [loss])
    listed = [asked] if isinstance(asked, str) else asked or []
    return list(dict.fromkeys([*listed, *of_loss, *data.task.metrics]))


def fit(estimator: Any, data: Prepared) -> tuple[Any, dict[str, Any] | None]:
    """The model; and, with a grid, how each of its points did."""
    if not data.options.grid:
        return estimator.fit(data.train), None
    metric, points = metric_names(estimator, data)[0], _with_grid(estimator, data.options.grid)
    say(f"Cross-validating {len(points)} settings in {data.options.folds} folds, by {metric}")
    validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=points,
        evaluator=make_evaluator(estimator, metric),
        numFolds=data.options.folds,
        foldCol=data.fold_column,
    ).fit(data.train)
    results = []
    for point, mean, spread in zip(points, validator.avgMetrics, validator.stdMetrics, strict=True):
        params = {param.name: value for param, value in point.items()}
        results.append({"params": params, "mean": float(mean), "deviation": float(spread)})
        say(f"  {metric} {mean:.6g} (deviation {spread:.2g}) with {params}")
    best = param_values(validator.bestModel, list(data.options.grid))
    say(f"Best: {best}")
    return validator.bestModel, {"metric": metric, "best": best, "results": results}


def refit(estimator: Any, tested: Any, data: Prepared) -> Any:
    """The tested model's like from all rows: the grid's best point, and as many iterations."""
    params = param_values(tested, list(data.options.grid))
    if "validationIndicatorCol" in data.column_params:
        params |= {"validationIndicatorCol": None, "earlyStoppingRounds": None}
        if tested.getEarlyStoppingRounds():
            params["maxIter"] = tested.bestIteration
    # A run that is resumed starts with the first fit, which must not find this one's checkpoint.
    if folder := param_values(estimator).get("checkpointDir"):
        params["checkpointDir"] = f"{folder}/refit"
    return estimator.copy().setParams(**params).fit(data.everything)


def _with_grid(estimator: Any, grid: dict[str, list]) -> list[dict]:
    builder = ParamGridBuilder()
    for name, values in grid.items():
        for value in values:
            estimator.copy().setParams(**{name: value})
        builder.addGrid(estimator.getParam(name), values)
    return builder.build()

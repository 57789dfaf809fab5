"""What the report reads off a fitted model: its task, params, features and learning curves."""

import re
from typing import Any

import numpy as np
import pandas as pd

from spark_hist_boost.cli.report.answer import Record
from spark_hist_boost.cli.report.markup import counted, exact
from spark_hist_boost.cli.report.page import Curves, Description, Setting
from spark_hist_boost.cli.report.sample import Task
from spark_hist_boost.losses.loss import Truth
from spark_hist_boost.losses.metrics import loss_metric, ndcg_positions
from spark_hist_boost.ml.logistic.model import largest_coefficients
from spark_hist_boost.ml.params import param_name
from spark_hist_boost.ml.trees.model import TreeModel
from spark_hist_boost.serving.explaining.held_out import held_out_loss
from spark_hist_boost.serving.explaining.sample import Sample
from spark_hist_boost.trees.train.tuning import CHOSEN

_DEPENDENCES, _COEFFICIENTS = 6, 12
_CURVE_POINTS = 12
# The other params that name columns say how the model was wired, and not what it is.
_TELLING_COLUMNS = "weightCol", "offsetCol", "groupCol"


def task_of(model: Any, record: Record) -> Task:
    """Return the task. The verdict goes by the model's own loss, if the test could measure it."""
    link, measured = model._link, record["test"]
    if link.kind == "classes":
        words = link.label_attribute.get("vals", [])  # An indexer's, for the labels' codes.
        labels = (words[int(x)] if x in range(len(words)) else x for x in model.trainedClasses)
        return Task("classes", "logloss", list(map(exact, labels)))
    if link.kind in ("aft", "cox"):
        return Task("survival", "concordance", is_logarithmic=True, is_hazard=link.kind == "cox")
    if link.task == "ranking":
        return Task("ranking", next(filter(ndcg_positions, measured), "ndcg@10"))
    names: list[str] = []
    if link.kind in ("labels", "targets"):
        names = link.names or [f"{record['label']}[{index}]" for index in range(link.count)]
    if link.kind == "labels":
        return Task("labels", "logloss", names)
    own = loss_metric(model._loss()).name
    return Task(
        kind="targets" if names else "amount",
        metric=own if own in measured or not measured else "rmse",
        names=names,
        losses=model._regression_losses(),
        levels=list(link.probabilities) if "quantiles" in model._scorer().names else [],
        coverage=model._band.coverage if model._band else None,
        is_logarithmic=link.is_logarithmic,
    )


def describe(model: Any, task: Task, record: Record, rows: Sample | None = None) -> Description:
    """Describe a model, and explain it on some test `rows`."""
    importance, dependences = None, []
    if rows is not None:
        importance = rows.importance()
        top = importance[:_DEPENDENCES]
        is_sure = top["importance"] > 2 * top["standardError"]
        features = rows.plottable(top[is_sure | (np.arange(len(top)) < _DEPENDENCES // 2)])
        dependences = [_outputs_shown(model, task, rows.dependence(one)) for one in features]
    is_trees = isinstance(model, TreeModel)
    return Description(
        task=task,
        method=_method(model) if is_trees else "a logistic regression",
        features=model.numFeatures,
        settings=_settings(model, record),
        importance=importance,
        dependences=dependences,
        coefficients={} if is_trees else largest_coefficients(model, _COEFFICIENTS),
        curves=_curves(model, task, rows),
    )


def _outputs_shown(model: Any, task: Task, curve: pd.DataFrame) -> pd.DataFrame:
    """Keep the outputs that `task.names` has names for, or else the one that matters."""
    if task.kind == "classes" and model.numClasses > 2:
        return curve.iloc[:, [0, *(1 + at for at in model._link.trained[task.is_binary :])]]
    return curve if task.has_several else curve.iloc[:, :2]


def _method(model: TreeModel) -> str:
    if model._value("boostingType") == "rf":
        return f"a random forest of {counted(model.getNumTrees, 'tree')}"
    return counted(model.getNumTrees, "boosted tree")


def _settings(model: Any, record: Record) -> list[Setting]:
    chosen = getattr(model, "chosenParams", {})
    searched = record.get("crossValidation", {}).get("best", {})
    choosable = set(map(param_name, CHOSEN))
    settings = []
    for param in filter(model.isDefined, model.params):
        name, value = param.name, model.getOrDefault(param)
        # A config file spells out the defaults, which only matters for what could be chosen.
        is_default = model.hasDefault(param) and value == model._defaultParamMap[param]
        origin = (
            "set" if model.isSet(param) and (name in choosable or not is_default) else "default"
        )
        if name in searched or name in chosen:
            origin = "cross-validated" if name in searched else "chosen"
        elif name.endswith(("Col", "Cols")) and name not in _TELLING_COLUMNS:
            origin = "default"
        meaning = re.split(r"[.:](?: |$)|, such as", param.doc)[0]
        is_about_one_value = meaning.startswith("'")
        settings.append(Setting(name, value, origin, "" if is_about_one_value else meaning))
    return sorted(settings, key=lambda one: one.origin != "set")


def _curves(model: Any, task: Task, rows: Sample | None) -> Curves:
    """Put the loss of the training rows beside that of the validation rows, or of test rows."""
    metric, factor, power = "logloss", 1.0, 1.0
    if task.kind in ("amount", "targets"):
        loss = model._loss()
        metric, factor = loss_metric(loss).name, loss.metric_factor
        power = 0.5 if loss.metric_is_root else 1.0
    elif task.kind in ("survival", "ranking"):
        metric = task.metric if task.kind == "ranking" else model._link.kind

    def as_metric(losses: Any) -> np.ndarray:
        return 1 - np.array(losses) if task.kind == "ranking" else np.array(losses) ** power

    curves: Curves = {metric: {}}
    if model.hasSummary:
        losses = factor * np.array(model.summary.objectiveHistory)
        depth = f" (first {model._value('maxPosition')} places)" if task.kind == "ranking" else ""
        curves[metric][f"Training{depth}"] = np.arange(len(losses)), as_metric(losses)
    for name, values in getattr(model, "metricHistory", {}).items():
        curves.setdefault(name, {})["Validation"] = np.arange(len(values)), np.array(values)
    # Dropout rescales earlier trees, so its model no longer has the earlier iterations.
    can_replay = isinstance(model, TreeModel) and model._value("boostingType") != "dart"
    if rows is not None and can_replay and "Validation" not in curves[metric]:
        iterations, losses = _held_out_losses(model, rows)
        curves[metric]["Test"] = iterations, as_metric(losses)
    if task.kind == "survival":  # These losses have a level that differs between sets of rows.
        curves[metric] = {name: (xs, ys - ys[0]) for name, (xs, ys) in curves[metric].items()}
    return {name: lines for name, lines in curves.items() if lines}


def _held_out_losses(model: TreeModel, rows: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Measure the model as it was after some of its iterations, most of them early ones."""
    total, block = model._ensemble.iterations, rows.block
    counts = np.unique(np.rint(np.linspace(0, 1, _CURVE_POINTS) ** 2 * total).astype(int))
    loss = held_out_loss(rows.model, rows.params)
    truth = Truth(loss.labels(block), block.weights, block.units)
    weights = np.add.reduceat(block.weights, block.units[:-1]) / np.diff(block.units)
    losses = []
    for count in counts.tolist():
        scores = model.truncated(count)._model.predictor.scores(block.features)
        scores += 0 if block.offsets is None else block.offsets
        losses.append(np.average(loss.values(scores, truth), weights=weights))
    return counts, np.array(losses)

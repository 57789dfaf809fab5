"""The numbers behind the charts."""

from typing import Any

import numpy as np
import pandas as pd
from pyspark.ml.linalg import SparseVector, Vector
from pyspark.sql import DataFrame

from spark_hist_boost.cli.holdout import sampled
from spark_hist_boost.cli.names import column, unused_name
from spark_hist_boost.ml.logistic import largest_coefficients

SCORED_ROWS, EXPLAINED_ROWS = 20_000, 300
_MOST_FEATURES = 15
_GROUPS = 10


def predictions(model: Any, test: DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Outcomes and predictions of a sample. With many classes, a pair for each row and class."""
    classes = getattr(model, "classes", None)
    output = model.getProbabilityCol() if classes else model.getPredictionCol()
    scored = model.transform(sampled(test, SCORED_ROWS // max(len(classes or []) // 10, 1)))
    labels, outputs = zip(
        *scored.select(column(model.getLabelCol()), column(output)).collect(), strict=True
    )
    if not classes:
        return np.array(labels, float), np.array(outputs)
    shown = charted_classes(model)
    outcomes = np.array([[label == own for own in shown] for label in labels], float)
    places = list(map(classes.index, shown))
    return outcomes.ravel(), np.array([own.toArray()[places] for own in outputs]).ravel()


def charted_classes(model: Any) -> list[Any]:
    """Of two, only the positive one."""
    trained = model.trainedClasses
    return trained[len(trained) == 2 :]


def roc(outcomes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rates of false and of true positives, at each distinct score."""
    counts = pd.DataFrame({"false": 1 - outcomes, "true": outcomes}).groupby(-scores).sum()
    rates = np.vstack([[0, 0], counts.cumsum() / counts.sum().clip(lower=1)])
    return rates[:, 0], rates[:, 1]


def group_means(
    outcomes: np.ndarray, scores: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    means = pd.DataFrame({"score": scores, "outcome": outcomes}).groupby(groups).mean()
    return means["score"].to_numpy(), means["outcome"].to_numpy()


def deciles(scores: np.ndarray) -> np.ndarray:
    return np.ceil(pd.Series(scores).rank(pct=True).to_numpy() * _GROUPS)


def importances(model: Any) -> tuple[str, dict[str, float]]:
    """With what they are."""
    if hasattr(model, "importancesToPandas"):
        table = model.importancesToPandas()
        shares = (table["gain"] / table["gain"].sum())[:_MOST_FEATURES]
        return "Share of the gain", dict(zip(table["featureName"], shares, strict=False))
    return "Largest coefficients", largest_coefficients(model, _MOST_FEATURES)


def shap_summary(model: Any, test: DataFrame) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """By feature: its contributions to a sample, and the ranks of its values from 0 to 1."""
    name, width = unused_name("contributions", test.columns), model.numFeatures + 1
    rows = model.copy().setContributionCol(name).transform(sampled(test, EXPLAINED_ROWS)).collect()
    used = model.importancesToPandas().sort_values("feature")
    slots = used["feature"].to_numpy()
    # With several classes, each row shows what speaks for its likeliest one.
    blocks = [
        row[model.getProbabilityCol()].toArray().argmax() if len(row[name]) > width else 0
        for row in rows
    ]
    values = np.array(
        [_at(row[name], b * width + slots) for row, b in zip(rows, blocks, strict=True)]
    )
    summary = {}
    for place in np.argsort(-np.abs(values).mean(axis=0), kind="stable")[:_MOST_FEATURES]:
        feature = used["featureName"].iloc[place]
        cells = pd.Series([_cell(model, row, feature, int(slots[place])) for row in rows])
        ranks = np.nan if feature in model.textFeatures else cells.rank(pct=True).to_numpy()
        summary[feature] = values[:, place], np.broadcast_to(ranks, len(rows))
    return summary


def _at(vector: Vector, slots: np.ndarray) -> np.ndarray:
    if isinstance(vector, SparseVector):
        return pd.Series(vector.values, vector.indices).reindex(slots, fill_value=0).to_numpy()
    return vector.toArray()[slots]


def _cell(model: Any, row: Any, feature: str, slot: int) -> Any:
    if not model.getFeaturesCols():
        return row[model.getFeaturesCol()][slot]
    return row.asDict().get(feature)

"""The report's content: its sections, and the numbers behind the charts that `charts.py` draws.

Most of it comes from the record that is saved as metrics.json. The rest scores a sample of the
test rows.
"""

from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from pyspark.ml.linalg import SparseVector, Vector
from pyspark.sql import DataFrame

from spark_hist_boost.cli.columns import column, unused_name
from spark_hist_boost.cli.holdout import sample_rows
from spark_hist_boost.cli.report import charts
from spark_hist_boost.cli.splitting import describe_test_rows
from spark_hist_boost.ml.logistic import largest_coefficients

_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;color:#222;background:#fff;max-width:1040px;margin:2em auto;
padding:0 1em;overflow-wrap:anywhere}h2{margin:1.6em 0 .4em;border-bottom:1px solid #ddd}
.charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(420px,100%),1fr));gap:1.5em}
figure{margin:0}table+.charts{margin-top:1em}figcaption{font-weight:600}
figcaption small{display:block;font-weight:400;color:#555}
svg{width:100%;font-size:12px}circle{opacity:.55}table{border-collapse:collapse}
td,th{padding:.15em 1.5em .15em 0;text-align:left;vertical-align:top}th{font-weight:500;color:#555}
.warning{background:#fff4dd;padding:.4em .8em;margin:.4em 0}
"""
_SCORED_ROWS, _SHAP_ROWS, _MAX_DOTS, _MAX_FEATURES = 20_000, 300, 1500, 15
_SAMPLE_NOTE = f"Up to {_SCORED_ROWS:,} test rows, unweighted"
_DIAGONAL = [0, 1], [0, 1]

_Figure = tuple[str, str, str]  # a title, a note and the chart


def report_page(record: dict[str, Any], model: Any, test: DataFrame) -> str:
    """Return report.html for the tested `model`. `record` is the content of metrics.json."""
    title = escape(f"{record['task'].capitalize()} of {record['label']}")
    rows = ", ".join(f"{count:,} {name}" for name, count in record["rows"].items())
    saved = "The saved model is the one that was tested."
    if record["refitted"]:
        saved = "The saved model was then refitted on all rows; this page shows the tested one."
    sections = {
        "Test results": _test_results(record, model, test) if record["test"] else "",
        "Learning curves": _figures(_learning_curves(record)),
        "Features": _figures(_feature_charts(model, test if record["test"] else None)),
        "Cross-validation": _grid_table(record.get("crossValidation")),
        "Where the time went": _figures([_time_chart(record)]),
        "Params": _table(record["params"].items()),
    }
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>{title}</title><style>{_STYLE}</style>"
    lines = [
        f'<!doctype html><html lang="en"><head>{head}</head><body>',
        f"<h1>{title}</h1><p>Rows: {rows}. spark-hist-boost {record['version']}.</p>",
        f"<p>Tested on {escape(describe_test_rows(record['testRows']))}. {saved}</p>",
        *(f'<p class="warning">{escape(warning)}</p>' for warning in record["warnings"]),
        *(f"<h2>{heading}</h2>{content}" for heading, content in sections.items() if content),
    ]
    return "\n".join(lines) + "\n</body></html>\n"


def importances(model: Any) -> tuple[str, dict[str, float]]:
    """Return the name of the importance measure, and its values for the leading features."""
    if hasattr(model, "importancesToPandas"):
        table = model.importancesToPandas()
        shares = (table["gain"] / table["gain"].sum())[:_MAX_FEATURES]
        return "Share of the gain", dict(zip(table["featureName"], shares, strict=False))
    return "Largest coefficients", largest_coefficients(model, _MAX_FEATURES)


def _test_results(record: dict[str, Any], model: Any, test: DataFrame) -> str:
    if "classes" in record:
        figures = _class_charts(model, test)
    else:
        figures = _value_charts(record["task"], model, test)
    return _table(record["test"].items()) + _figures(figures)


def _class_charts(model: Any, test: DataFrame) -> Iterator[_Figure]:
    """Yield the ROC and calibration curves. With many classes, each is pooled against the rest."""
    classes, trained = model.classes, model.trainedClasses
    shown = trained[1:] if len(trained) == 2 else trained
    size = _SCORED_ROWS // max(len(classes) // 10, 1)
    labels, vectors = _score_sample(model, test, model.getProbabilityCol(), size)
    indices = list(map(classes.index, shown))
    outcomes = np.array([[label == name for name in shown] for label in labels], float).ravel()
    scores = np.array([vector.toArray()[indices] for vector in vectors]).ravel()
    note = _SAMPLE_NOTE
    note += f"; {shown[0]} is positive" if len(shown) == 1 else "; all classes pooled"
    counts = pd.DataFrame({"false": 1 - outcomes, "true": outcomes}).groupby(-scores).sum()
    rates = np.vstack([[0, 0], counts.cumsum() / counts.sum().clip(lower=1)])
    axes = "false positive rate", "true positive rate"
    yield "ROC curve", note, charts.plot((rates[:, 0], rates[:, 1]), *axes, guide=_DIAGONAL)
    means = _group_means(outcomes, scores, np.minimum(scores * 10 // 1, 9))
    yield "Calibration", note, charts.plot(means, "probability", "observed rate", guide=_DIAGONAL)


def _value_charts(task: str, model: Any, test: DataFrame) -> Iterator[_Figure]:
    labels, predictions = _score_sample(model, test, model.getPredictionCol(), _SCORED_ROWS)
    outcomes, scores = np.array(labels, float), np.array(predictions)
    if task == "regression":
        dots = scores[:_MAX_DOTS], (outcomes - scores)[:_MAX_DOTS]
        level = [scores.min(), scores.max()], [0, 0]
        chart = charts.plot(dots, "prediction", "label - prediction", dots=True, guide=level)
        yield "Residuals", f"Up to {_MAX_DOTS:,} test rows", chart
    deciles = np.ceil(pd.Series(scores).rank(pct=True).to_numpy() * 10)
    chart = charts.plot(_group_means(outcomes, scores, deciles), "prediction", "mean label")
    yield "Labels by decile of the prediction", _SAMPLE_NOTE, chart


def _score_sample(model: Any, test: DataFrame, output: str, size: int) -> tuple[list, list]:
    """Return the labels of a sample of the test rows, and their values in the column `output`."""
    scored = model.transform(sample_rows(test, size))
    rows = scored.select(column(model.getLabelCol()), column(output)).collect()
    return [row[0] for row in rows], [row[1] for row in rows]


def _group_means(outcomes: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> charts.Series:
    means = pd.DataFrame({"score": scores, "outcome": outcomes}).groupby(groups).mean()
    return means["score"].to_numpy(), means["outcome"].to_numpy()


def _learning_curves(record: dict[str, Any]) -> Iterator[_Figure]:
    validation = record.get("validation", {})
    histories = {("Training loss", "loss"): record["training"]["objectiveHistory"]}
    histories |= {(f"Validation {k}", k): v for k, v in validation.get("history", {}).items()}
    for (title, name), values in histories.items():
        note = f"Best iteration: {validation['bestIteration']}" if name != "loss" else ""
        yield title, note, charts.plot((np.arange(len(values)), values), "iteration", name)


def _feature_charts(model: Any, test: DataFrame | None) -> Iterator[_Figure]:
    title, weights = importances(model)
    if weights:
        yield "Importance", title, charts.bars(weights, title.lower())
    if weights and test is not None and model.hasParam("contributionCol"):
        note = "A dot is a test row. Red: a high value; blue: a low one; grey: text or missing"
        chart = charts.strips(_shap_summary(model, test), "contribution to the raw score")
        yield "SHAP summary", note, chart


def _shap_summary(model: Any, test: DataFrame) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each leading feature's SHAP values in a sample, and its values' ranks from 0 to 1."""
    name = unused_name("contributions", test.columns)
    rows = model.copy().setContributionCol(name).transform(sample_rows(test, _SHAP_ROWS)).collect()
    used = model.importancesToPandas().sort_values("feature")
    slots, width = used["feature"].to_numpy(), model.numFeatures + 1
    values = np.empty((len(rows), len(slots)))
    for index, row in enumerate(rows):
        # With several classes, each row shows what speaks for its likeliest one.
        block = row[model.getProbabilityCol()].toArray().argmax() if len(row[name]) > width else 0
        values[index] = _take(row[name], block * width + slots)
    summary = {}
    for index in np.argsort(-np.abs(values).mean(axis=0), kind="stable")[:_MAX_FEATURES]:
        feature = used["featureName"].iloc[index]
        if model.getFeaturesCols():
            cells = pd.Series([row.asDict().get(feature) for row in rows])
        else:
            cells = pd.Series([row[model.getFeaturesCol()][int(slots[index])] for row in rows])
        ranks = np.nan if feature in model.textFeatures else cells.rank(pct=True).to_numpy()
        summary[feature] = values[:, index], np.broadcast_to(ranks, len(rows))
    return summary


def _take(vector: Vector, slots: np.ndarray) -> np.ndarray:
    if isinstance(vector, SparseVector):
        return pd.Series(vector.values, vector.indices).reindex(slots, fill_value=0).to_numpy()
    return vector.toArray()[slots]


def _grid_table(tuning: dict[str, Any] | None) -> str:
    if not tuning:
        return ""
    rows = []
    for point in tuning["results"]:
        params = ", ".join(f"{name} = {value}" for name, value in point["params"].items())
        score = f"{tuning['metric']} {point['mean']:.6g} \u00b1 {point['deviation']:.2g}"
        rows.append((params, f"{score} (best)" if point["params"] == tuning["best"] else score))
    return _table(rows)


def _time_chart(record: dict[str, Any]) -> _Figure:
    training = record["training"]
    phases = {f"fit: {name}": time for name, time in training["secondsByPhase"].items()}
    rest = "cross-validation" if "crossValidation" in record else "fit: the rest"
    seconds = {"preparing": record["seconds"]["preparing"], **phases}
    seconds[rest] = max(training["seconds"] - sum(phases.values()), 0)
    seconds |= record["seconds"]
    note = f"{training['rounds']:,} rounds on {', then '.join(training['transports'])}"
    return "Seconds by phase", note, charts.bars(seconds, "seconds")


def _figures(figures: Iterable[_Figure]) -> str:
    content = "".join(
        f"<figure><figcaption>{escape(title)}<small>{escape(note)}&nbsp;</small></figcaption>"
        f"{chart}</figure>"
        for title, note, chart in figures
    )
    return f'<div class="charts">{content}</div>' if content else ""


def _table(rows: Iterable[tuple[str, Any]]) -> str:
    cells = ((name, f"{x:.6g}" if isinstance(x, float) else str(x)) for name, x in rows)
    lines = (f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in cells)
    return f"<table>{''.join(lines)}</table>"

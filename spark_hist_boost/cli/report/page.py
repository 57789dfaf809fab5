"""The page: which charts and tables, in which order."""

from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

import numpy as np
from pyspark.sql import DataFrame

from spark_hist_boost.cli.report import charts, evidence
from spark_hist_boost.cli.splitting import describe_test_rows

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
_SAMPLE = f"Up to {evidence.SCORED_ROWS:,} test rows, unweighted"
_DOTS = 1500
_DIAGONAL = [0, 1], [0, 1]


def report_page(record: dict[str, Any], model: Any, test: DataFrame) -> str:
    """`record` is the content of metrics.json."""
    title = escape(f"{record['task'].capitalize()} of {record['label']}")
    rows = ", ".join(f"{count:,} {name}" for name, count in record["rows"].items())
    scorable = test if record["test"] else None
    sections = {
        "Test results": _test_results(record, model, scorable),
        "Learning curves": _figures(_learning(record)),
        "Features": _figures(_features(model, scorable)),
        "Cross-validation": _tuning(record.get("crossValidation")),
        "Where the time went": _figures(_time(record)),
        "Params": _table(record["params"].items()),
    }
    body = [
        f"<h1>{title}</h1><p>Rows: {rows}. spark-hist-boost {record['version']}.</p>",
        f"<p>{escape(_method(record))}</p>",
        *(f'<p class="warning">{escape(warning)}</p>' for warning in record["warnings"]),
        *(f"<h2>{heading}</h2>{content}" for heading, content in sections.items() if content),
    ]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>{title}</title><style>{_STYLE}</style>"
    return "\n".join(
        [f'<!doctype html><html lang="en"><head>{head}</head><body>', *body, "</body></html>\n"]
    )


Figure = tuple[str, str, str]  # a title, a note and the chart


def _method(record: dict[str, Any]) -> str:
    saved = "The saved model is the one that was tested."
    if record["refitted"]:
        saved = "The saved model was then refitted on all rows; this page shows the tested one."
    return f"Tested on {describe_test_rows(record['testRows'])}. {saved}"


def _test_results(record: dict[str, Any], model: Any, test: DataFrame | None) -> str:
    if test is None:
        return ""
    table = _table(record["test"].items())
    if "classes" in record:
        return table + _figures(_class_charts(model, test))
    return table + _figures(_value_charts(record["task"], model, test))


def _class_charts(model: Any, test: DataFrame) -> Iterator[Figure]:
    outcomes, scores = evidence.predictions(model, test)
    shown = evidence.charted_classes(model)
    note = _SAMPLE + (f"; {shown[0]} is positive" if len(shown) == 1 else "; all classes pooled")
    curve, axes = evidence.roc(outcomes, scores), ("false positive rate", "true positive rate")
    yield "ROC curve", note, charts.plot(curve, *axes, guide=_DIAGONAL)
    means = evidence.group_means(outcomes, scores, np.minimum(scores * 10 // 1, 9))
    yield "Calibration", note, charts.plot(means, "probability", "observed rate", guide=_DIAGONAL)


def _value_charts(task: str, model: Any, test: DataFrame) -> Iterator[Figure]:
    outcomes, scores = evidence.predictions(model, test)
    if task == "regression":
        dots = (scores[:_DOTS], (outcomes - scores)[:_DOTS])
        level = [scores.min(), scores.max()], [0, 0]
        chart = charts.plot(dots, "prediction", "label - prediction", dots=True, guide=level)
        yield "Residuals", f"Up to {_DOTS:,} test rows", chart
    means = evidence.group_means(outcomes, scores, evidence.deciles(scores))
    chart = charts.plot(means, "prediction", "mean label")
    yield "Labels by decile of the prediction", _SAMPLE, chart


def _learning(record: dict[str, Any]) -> Iterator[Figure]:
    validation = record.get("validation", {})
    histories = {("Training loss", "loss"): record["training"]["objectiveHistory"]}
    histories |= {(f"Validation {k}", k): v for k, v in validation.get("history", {}).items()}
    for (title, name), values in histories.items():
        note = f"Best iteration: {validation['bestIteration']}" if name != "loss" else ""
        yield title, note, charts.plot((np.arange(len(values)), values), "iteration", name)


def _features(model: Any, test: DataFrame | None) -> Iterator[Figure]:
    title, weights = evidence.importances(model)
    if weights:
        yield "Importance", title, charts.bars(weights, title.lower())
    if weights and test is not None and model.hasParam("contributionCol"):
        note = "A dot is a test row. Red: a high value; blue: a low one; grey: text or missing"
        chart = charts.strips(evidence.shap_summary(model, test), "contribution to the raw score")
        yield "SHAP summary", note, chart


def _tuning(tuning: dict[str, Any] | None) -> str:
    if not tuning:
        return ""
    return _table(
        (
            ", ".join(f"{name} = {value}" for name, value in own["params"].items()),
            f"{tuning['metric']} {own['mean']:.6g} \u00b1 {own['deviation']:.2g}"
            + " (best)" * (own["params"] == tuning["best"]),
        )
        for own in tuning["results"]
    )


def _time(record: dict[str, Any]) -> Iterator[Figure]:
    training = record["training"]
    phases = {f"fit: {name}": own for name, own in training["secondsByPhase"].items()}
    rest = "cross-validation" if "crossValidation" in record else "fit: the rest"
    seconds = {"preparing": record["seconds"]["preparing"], **phases}
    seconds[rest] = max(training["seconds"] - sum(phases.values()), 0)
    seconds |= record["seconds"]
    note = f"{training['rounds']:,} rounds on {', then '.join(training['transports'])}"
    yield "Seconds by phase", note, charts.bars(seconds, "seconds")


def _figures(figures: Iterable[Figure]) -> str:
    content = "".join(
        f"<figure><figcaption>{escape(title)}<small>{escape(note)}&nbsp;</small></figcaption>"
        f"{chart}</figure>"
        for title, note, chart in figures
    )
    return content and f'<div class="charts">{content}</div>'


def _table(rows: Iterable[tuple[str, Any]]) -> str:
    cells = ((name, f"{own:.6g}" if isinstance(own, float) else str(own)) for name, own in rows)
    lines = (f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in cells)
    return f"<table>{''.join(lines)}</table>"

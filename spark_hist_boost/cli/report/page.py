"""The page as a whole, with its sections about the model, its training and its data."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from spark_hist_boost.cli.report import charts
from spark_hist_boost.cli.report.answer import Record, answer, cards, file_name
from spark_hist_boost.cli.report.baseline import takes_offsets
from spark_hist_boost.cli.report.charts import Line
from spark_hist_boost.cli.report.comparison import Comparison, metric_name, metric_text
from spark_hist_boost.cli.report.features import (
    coefficient_figure,
    dependence_figures,
    importance_figure,
)
from spark_hist_boost.cli.report.markup import (
    Content,
    Html,
    counted,
    exact,
    figure,
    folded,
    grid,
    listed,
    name,
    number,
    plain,
    section,
    table,
    tag,
    with_note,
)
from spark_hist_boost.cli.report.results import decision_section, weakness_section
from spark_hist_boost.cli.report.sample import Task
from spark_hist_boost.cli.report.style import STYLE

# Should a name ever get through as markup, the browser would still run and fetch nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MOST_LISTED = 40
_REASONS = {
    "dropped": "Dropped on request",
    "read by the label": "Part of what is predicted",
    "read by the event": "Part of what is predicted",
    "the group": "Names the queries",
}
_ROWS = {
    "train": "Learnt from",
    "validation": "Validated on, during training",
    "test": "Tested on",
    "overlapping": "Left out, as later rows of an earlier query or duplicates of an earlier row",
    "skipped": "Left out, for lack of a label",
}

# By metric, and then by the rows that it was measured on: some iterations, and its values there.
Curves = dict[str, dict[str, tuple[np.ndarray, np.ndarray]]]


class Setting(NamedTuple):
    """A param's value, and where that came from."""

    param: str
    value: Any
    origin: str  # "set", "chosen", "cross-validated" or "default"
    meaning: str


@dataclass(frozen=True)
class Description:
    """What the page says of a model, besides its test."""

    task: Task
    method: str  # such as "120 boosted trees"
    features: int
    settings: list[Setting] = field(default_factory=list)
    importance: pd.DataFrame | None = None  # as from `permutationImportance`
    dependences: list[pd.DataFrame] = field(default_factory=list)  # for `dependence_figures`
    coefficients: dict[str, float] = field(default_factory=dict)  # a linear model's largest
    curves: Curves = field(default_factory=dict)


def render_page(record: Record, model: Description, test: Comparison | None) -> str:
    """Return report.html. `record` is the content of metrics.json."""
    task, data = model.task, record.get("data") or record["testRows"].get("path")
    subject = record["label"]
    if task.has_several:
        is_short = len(task.names) == 2
        subject = " and ".join(task.names) if is_short else f"{len(task.names):,} {task.kind}"
    title = f"{'Ranking by' if task.kind == 'ranking' else 'Predicting'} {subject}"
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", name="generator", content="spark-hist-boost"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", plain(title)),
        tag("style", Html(STYLE)),
    )
    with np.errstate(all="ignore"):  # What is undefined, such as 0 of 0, is shown as a dash.
        body = (
            tag(
                "header",
                tag("p", "Model report", [" \N{MIDDLE DOT} ", file_name(data)] if data else None),
                tag("h1", title),
                answer(record, task, model.features, test),
                cards(test) if test else None,
                (
                    tag("p", tag("b", "Warning: "), one, class_="warning")
                    for one in record["warnings"]
                ),
            ),
            [decision_section(test, record["label"]), weakness_section(test)] if test else None,
            section("What it relies on", _features(model)),
            section("The data", grid(_rows(record), _left_out(record))),
            section("The training", _training(record, model)),
            tag("footer", _notes(record, test)),
        )
        return f"<!doctype html>{tag('html', tag('head', head), tag('body', body), lang='en')}\n"


def _features(model: Description) -> Content:
    coefficients = coefficient_figure(model.coefficients) if model.coefficients else None
    importance = None
    if model.importance is not None:
        importance = importance_figure(model.importance, wide=not coefficients)
    return grid(importance, coefficients), dependence_figures(model.task, model.dependences)


def _rows(record: Record) -> Html:
    counts = record["rows"]
    lines = [[words, f"{counts[role]:,}"] for role, words in _ROWS.items() if counts.get(role)]
    paths = record.get("data"), record["testRows"].get("path")
    note: list[Content] = (
        ["From ", listed([name(path) for path in paths if path]), ". "] if any(paths) else []
    )
    if record["testRows"]["by"] == "time":
        note.append(
            "The latest rows make the test, since the model will be used on later ones still."
        )
    return figure("Rows", note, table([], lines))


def _left_out(record: Record) -> Html | None:
    if "leftOut" not in record:
        return None
    by_reason: dict[str, list[Content]] = {}
    for column, reason in record["leftOut"].items():
        words = reason.partition(" (")[0]  # What follows is advice for the command line.
        words = _REASONS.get(words, words.capitalize())
        by_reason.setdefault(words, []).append(name(column))
    lines = [[listed(names, _MOST_LISTED), words] for words, names in by_reason.items()]
    note = "The model does not learn from these." if lines else "There are none."
    return figure("Columns that were left out", note, table([], lines, "words"))


def _training(record: Record, model: Description) -> Content:
    summary = f"The model is {model.method}."
    if training := record.get("training"):
        summary += f" Training took {number(training['seconds'])} seconds."
    if record.get("refitted"):
        summary += " The saved model was then refitted on all rows; this page shows the tested one."
    elif training:
        summary += " The saved model is the one that was tested."
    given = [one for one in model.settings if one.origin != "default"]
    lines = (
        [
            with_note(tag("code", plain(one.param)), one.meaning),
            _value(one.value),
            one.origin.capitalize(),
        ]
        for one in given
    )
    params = table(["Param", "Value", "Origin"], lines, "words params") if given else None
    note = "What was set, or chosen from the data." if given else "All have their defaults."
    rest = [
        [tag("code", plain(one.param)), _value(one.value)]
        for one in model.settings
        if one.origin == "default"
    ]
    return [
        tag("p", summary),
        grid(
            _learning_curves(record, model),
            _grid_results(record),
            figure("Params", note, params, wide=True),
        ),
        folded(f"The other params ({len(rest)})", table([], rest, "words params"))
        if rest
        else None,
        folded("Where the time went", _time_chart(record)) if training else None,
    ]


def _value(value: Any) -> Content:
    if isinstance(value, list) and len(value) > _MOST_LISTED:
        return listed(list(map(exact, value)), _MOST_LISTED)
    return exact(value)


def _learning_curves(record: Record, model: Description) -> Iterator[Html]:
    validation = record.get("validation", {})
    deciding = next(iter(validation.get("history", [])), None)
    for place, (metric, by_rows) in enumerate(model.curves.items()):
        lines = [
            Line(rows, *curve, "first" if rows.startswith("Training") else "second", has_dots=False)
            for rows, curve in by_rows.items()
        ]
        note = (
            "A gap that keeps growing means that it is learning the training rows by heart."
            if len(lines) > 1
            else ""
        )
        if metric == deciding:
            note += f" Validation was best at iteration {validation['bestIteration']:,}."
        title = "Learning curve" if not place else f"Validation {metric_name(metric)}"
        chart = charts.plot(lines, "Iteration", metric_name(metric, capital=True))
        yield figure(
            title, note, chart, wide=len(model.curves) == 1 and "crossValidation" not in record
        )


def _grid_results(record: Record) -> Html | None:
    if not (tuning := record.get("crossValidation")):
        return None
    lines = []
    for point in tuning["results"]:
        params = [
            tag("code", plain(param), f" = {exact(value)}", class_="line")
            for param, value in point["params"].items()
        ]
        mean = metric_text(tuning["metric"], point["mean"])
        is_best = point["params"] == tuning["best"]
        lines.append(
            [params, tag("b", f"{mean} (best)") if is_best else mean, number(point["deviation"])]
        )
    heads = "Params", metric_name(tuning["metric"], capital=True), "Deviation"
    return figure("Cross-validation", "The mean of the folds.", table(heads, lines))


def _time_chart(record: Record) -> Content:
    training = record["training"]
    phases = {f"fit: {phase}": time for phase, time in training["secondsByPhase"].items()}
    rest = "cross-validation" if "crossValidation" in record else "fit: the rest"
    seconds = {"preparing": record["seconds"]["preparing"], **phases}
    seconds[rest] = max(training["seconds"] - sum(phases.values()), 0)
    seconds |= record["seconds"]
    note = (
        f"Seconds. The fit took {counted(training['rounds'], 'round')} on "
        f"{', then '.join(training['transports'])}."
    )
    return [tag("p", note), charts.bars(list(seconds), list(seconds.values()))]


def _notes(record: Record, test: Comparison | None) -> Iterator[Html]:
    """Yield the small print: what the constant is, and what the figures were computed from."""
    if test:
        task, rows = test.task, test.rows
        chosen = "the training rows" if "train" in record["rows"] else "the test rows themselves"
        notes = [
            f"The constant is the one prediction for all rows that does best on {chosen}, by "
            "each metric."
        ]
        if task.kind in ("ranking", "survival"):
            order = "a random order" if rows.offsets is None else "the order of their offsets"
            notes = [f"A constant prediction ties all rows, and so scores as {order} does."]
        elif rows.offsets is not None and takes_offsets(task):
            notes.append("It is added to each row's offset.")
        notes.append(
            "Intervals are at 95%, and compare the model and the constant on the same "
            f"{task.unit[1]}."
        )
        if task.kind == "survival":
            notes.append(
                "The concordance of a period or a segment counts all pairs with a row in it."
            )
        if task.has_several:
            notes.append(
                f"A relative error is the mean over the {task.kind} of their errors, each as "
                "a share of its constant's."
            )
        if (rows.weights != 1).any():
            notes.append("Metrics and shares count each row by its weight.")
        if len(rows) < record["rows"]["test"]:
            notes.append(
                f"The metrics are of all test rows, and the other figures of {len(rows):,}."
            )
        yield tag("p", " ".join(notes))
    yield tag("p", f"Made by spark-hist-boost {record['version']}.")

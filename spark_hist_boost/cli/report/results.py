"""The sections about the test: what a decision needs, and where the model is weakest."""

from collections.abc import Iterator

import numpy as np

from spark_hist_boost.cli.report import charts
from spark_hist_boost.cli.report.amounts import amount_figures, error_figures
from spark_hist_boost.cli.report.answer import change_text, outcome_of
from spark_hist_boost.cli.report.charts import Line
from spark_hist_boost.cli.report.classes import class_figures, confusion, thresholds
from spark_hist_boost.cli.report.comparison import Comparison, metric_name
from spark_hist_boost.cli.report.gains import Estimate, Terms
from spark_hist_boost.cli.report.markup import (
    UNDEFINED,
    Content,
    Html,
    counted,
    figure,
    folded,
    grid,
    name,
    number,
    percent,
    section,
    table,
    tag,
    with_note,
)
from spark_hist_boost.cli.report.orders import ranking_figures, survival_figures
from spark_hist_boost.cli.report.sample import Groups, outputs_of_one
from spark_hist_boost.cli.report.segments import worst_segments

_MOST_PERIODS, _PERIOD_UNITS = 12, 30
_MOST_LISTED, _MOST_DETAILED = 100, 12  # among several labels


def decision_section(test: Comparison, label: str) -> Html | None:
    """Return the task's own figures."""
    task, rows = test.task, test.rows
    if task.has_several:
        return section(f"Each of the {task.kind}", grid(_by_label(test)), _details_by_label(test))
    if task.kind == "classes":
        return section("What it gets right and wrong", grid(class_figures(task, rows)))
    if task.kind == "amount":
        return section("How close it comes", grid(amount_figures(test)))
    if task.kind == "survival":
        return section(
            "How well it tells risks apart", grid(survival_figures(task, rows, name(label)))
        )
    return section("How well it ranks", grid(ranking_figures(test)))


def weakness_section(test: Comparison) -> Html | None:
    """Return the task's metric over time, and in the segments where it is worst."""
    if not (terms := test.main_terms):
        return None
    metric = metric_name(test.task.metric, capital=True)
    if test.task.has_several:
        metric = f"Relative {metric_name(test.task.metric)}"
    return section(
        "Where it is weakest", grid(_over_time(test, terms, metric), _segments(test, terms, metric))
    )


def _over_time(test: Comparison, terms: Terms, metric: str) -> Html | None:
    if test.times is None or test.rows.times is None:
        return None
    count = min(max(len(test.times) // _PERIOD_UNITS, 2), _MOST_PERIODS)
    periods = Groups.by_size(test.times, terms.weights, count)
    if len(periods) < 2:
        return None
    middles, (ours, theirs) = periods.quantiles(test.times, 0.5), terms.values(periods)
    lines = [Line("Model", middles, ours), Line("Constant", middles, theirs, "guide")]
    ahead = np.sum(ours < theirs if terms.is_loss else ours > theirs)
    note = (
        f"{'Lower' if terms.is_loss else 'Higher'} is better. The model is ahead of the constant "
        f"in {ahead} of {len(periods)} periods, of about {periods.sizes.mean():,.0f} "
        f"{test.task.unit[1]} each."
    )
    return figure(
        "The score over time", note, charts.plot(lines, name(test.rows.times.name), metric)
    )


def _segments(test: Comparison, terms: Terms, metric: str) -> Html | None:
    charted = [] if test.rows.times is None else [test.rows.times.name]
    columns = test.columns.drop(columns=charted, errors="ignore")
    segments, compared = worst_segments(terms, columns, test.shared_times)
    title, units = "The worst segments", test.task.unit[1]
    if not segments:
        note = "A segment is a category or a range of a feature, unless that is in a wide vector."
        found = f"Of {counted(compared, 'segment')}, none is worse than chance would explain."
        return figure(title, note, found if compared else f"No segment has enough {units}.")
    lines = [
        [
            [tag("b", name(one.feature)), " ", name(one.values)],
            percent(one.share),
            number(one.model),
            number(one.constant),
        ]
        for one in segments
    ]
    lines.append([f"All {units}", "100%", *(number(values[0]) for values in terms.values())])
    heads = ["Segment", units.capitalize(), metric, "Constant"]
    note = f"Of {counted(compared, 'segment')}, the worst that chance does not explain."
    if test.task.kind == "survival" and test.rows.offsets is None:  # The constant has 0.5 in all.
        heads, lines = heads[:-1], [line[:-1] for line in lines]
    else:
        note += f" Where the constant does badly too, the {units} are hard to predict."
    return figure(title, note, table(heads, lines, "totalled"))


def _by_label(test: Comparison) -> Html:
    task, lines = test.task, []
    areas = test.terms_by_label("auc") if task.kind == "labels" else [None] * len(task.names)
    parts = zip(task.names[:_MOST_LISTED], test.terms_by_label(task.metric), areas, strict=False)
    for label, terms, area in parts:
        assert terms
        note = f"AUC {number(area.values()[0][0])}" if area else None
        values = (number(x[0]) for x in terms.values())
        change = _change(task.metric, terms.gain(test.shared_times))
        lines.append([with_note(name(label), note), *values, change])
    metric = metric_name(task.metric, capital=True)
    body = table([task.kind.capitalize()[:-1], metric, "Constant", "Change"], lines)
    note = "Each is compared with a constant of its own. Beneath a change is its 95% interval."
    if len(lines) < len(task.names):
        note += f" These are the first {len(lines)} of {len(task.names):,}."
    return figure("Against the constant", note, body)


def _change(metric: str, gain: Estimate) -> Content:
    if not np.isfinite(gain.value):
        return UNDEFINED
    change, interval = change_text(metric, gain, is_loss=True)
    cell = with_note(tag("b", change), interval if gain.has_interval else None)
    return tag("span", cell, class_=outcome_of(gain))


def _details_by_label(test: Comparison) -> Iterator[Html]:
    task, constant = test.task.of_one, test.constant("mae")
    for index, label in enumerate(test.task.names[:_MOST_DETAILED]):
        rows = test.rows.of_one(index)
        figures: Content
        if task.is_binary:
            figures = confusion(task, rows), thresholds(task, rows)
        else:
            figures = error_figures(rows, outputs_of_one(constant, index))
        yield folded(name(label), grid(figures), is_open=index < 2)

"""What a decision needs of a regressor: how large its errors are, and whether its ranges hold."""

from collections.abc import Iterator

import numpy as np

from spark_hist_boost.cli.report import charts
from spark_hist_boost.cli.report.charts import Line
from spark_hist_boost.cli.report.comparison import Comparison
from spark_hist_boost.cli.report.gains import pinball, share_of
from spark_hist_boost.cli.report.markup import (
    Html,
    exact,
    figure,
    number,
    percent,
    table,
    with_note,
)
from spark_hist_boost.cli.report.sample import Groups, Outputs, Sample, Task, quantile

_ERROR_LEVELS = 0.25, 0.5, 0.75, 0.9, 0.95, 0.99
_CHARTED_GROUPS, _LISTED_GROUPS, _GROUP_ROWS = 10, 5, 10


def amount_figures(test: Comparison) -> Iterator[Html]:
    """Yield the figures for one amount, with those of its quantiles and its interval."""
    task, rows = test.task, test.rows
    if task.coverage and "interval" in rows.outputs:
        yield from _interval(test, task.coverage)
    if task.metric == "quantile":
        yield from _quantiles(test)
    # The error of another quantile than the median is meant to be one-sided.
    if task.metric != "quantile" or _predicts_median(task, rows.outputs):
        yield from error_figures(rows, test.constant("mae"))


def error_figures(rows: Sample, constant: Outputs) -> Iterator[Html]:
    """Yield the errors by their own size, and by that of the prediction."""
    predictions, labels = rows.outputs["prediction"], rows.labels
    errors = [np.abs(x["prediction"] - labels) for x in (rows.outputs, constant)]
    groups = _by_prediction(rows, _CHARTED_GROUPS)
    predicted, band = groups.means(predictions), _middle_band(groups, labels)
    lines = [
        Line("Mean", predicted, groups.means(labels), band=band),
        Line("Ideal", predicted[[0, -1]], predicted[[0, -1]], "guide"),
    ]
    means = number(rows.mean(predictions)), number(rows.mean(labels))
    note = "The mean prediction is {}, and the actual mean {}.".format(*means)
    note += " The shaded area holds 80% of the actual values."
    yield figure("Predicted and actual", note, charts.plot(lines, "Predicted", "Actual"))

    sizes = (
        [f"{level:.0%} of rows", *(number(quantile(x, rows.weights, level)) for x in errors)]
        for level in _ERROR_LEVELS
    )
    note = "The size that the error stays within, whether the prediction is too high or too low."
    yield figure("How large the errors are", note, table(["In", "Model", "Constant"], sizes))

    groups = _by_prediction(rows, _LISTED_GROUPS)
    columns = (map(number, groups.means(x)) for x in (labels, *errors))
    heads = "Prediction", "Mean actual", "Mean error", "Error of the constant"
    by_size = table(heads, zip(_ranges(groups, predictions), *columns, strict=True))
    note = "Rows in groups of about equal size, from the lowest predictions to the highest."
    yield figure("Errors by the size of the prediction", note, by_size, wide=True)


def _interval(test: Comparison, promised: float) -> Iterator[Html]:
    rows, labels = test.rows, test.rows.labels
    low, high = rows.outputs["interval"].T
    inside = (low <= labels) & (labels <= high)
    held = share_of(inside, rows.weights, test.shared_times)
    note = f"They hold {percent(held.value)} of the actual values"
    if held.has_interval:
        side = "less than" if held.high < promised else "more than" if held.low > promised else ""
        note += f" (95% interval: {percent(held.low)} to {percent(held.high)}), which is "
        note += f"{side or 'in line with'} the promised {exact(100 * promised)}%"
    widths = (
        rows.mean(np.diff(x["interval"])[:, 0]) for x in (rows.outputs, test.constant("coverage"))
    )
    note += ". Their mean width is {}, and that of the constant's {}.".format(*map(number, widths))
    groups = _by_prediction(rows, _LISTED_GROUPS)
    shares = (map(percent, groups.means(x)) for x in (labels < low, inside, labels > high))
    ranges, width = _ranges(groups, rows.outputs["prediction"]), groups.means(high - low)
    lines = zip(ranges, *shares, map(number, width), strict=True)
    heads = "Prediction", "Below", "Within", "Above", "Width"
    yield figure("Do the intervals hold?", note, table(heads, lines))

    groups = _by_prediction(rows, _CHARTED_GROUPS)
    along, title = groups.means(rows.outputs["prediction"]), "Predicted"
    if rows.times is not None and rows.times.nunique() > 2:
        groups = Groups.by_size(rows.times.to_numpy(), rows.weights, _count(rows, _CHARTED_GROUPS))
        along, title = groups.quantiles(rows.times.to_numpy(), 0.5), str(rows.times.name)
    curves = [
        Line("Model", along, groups.means(inside)),
        Line("Promised", along[[0, -1]], [promised] * 2, "guide"),
    ]
    chart = charts.plot(curves, title, "Coverage", percent="y", zero=True)
    yield figure(
        "Coverage in parts of the test",
        "The promise is for all rows together, and for rows like those of training.",
        chart,
    )


def _quantiles(test: Comparison) -> Iterator[Html]:
    task, rows, constant = test.task, test.rows, test.constant("quantile")
    levels, ours = task.quantiles, rows.outputs
    if not task.levels:
        ours, constant = ({"quantiles": x["prediction"][:, None]} for x in (ours, constant))
    losses = [pinball(levels, rows, x) for x in (ours, constant)]
    lines = []
    for index, level in enumerate(levels):
        below = share_of(
            rows.labels <= ours["quantiles"][:, index], rows.weights, test.shared_times
        )
        doubt = f"{percent(below.low)} to {percent(below.high)}" if below.has_interval else None
        means = (number(rows.mean(x[:, index])) for x in losses)
        lines.append([f"{exact(100 * level)}%", with_note(percent(below.value), doubt), *means])
    note = "A quantile is right if that share of the actual values is at or below it."
    heads = "Quantile", "Values at or below", "Pinball loss", "Loss of the constant"
    yield figure("Do the quantiles hold?", note, table(heads, lines))

    groups = _by_prediction(rows, _CHARTED_GROUPS)
    along, curves = groups.means(rows.outputs["prediction"]), []
    for place, index in enumerate(sorted({0, len(levels) // 2, len(levels) - 1})):
        below_by_group = groups.means(rows.labels <= ours["quantiles"][:, index])
        title, style = f"{exact(100 * levels[index])}%", charts.STYLES[place]
        curves.append(Line(title, along, below_by_group, style))
        curves.append(Line(None, along[[0, -1]], [levels[index]] * 2, "guide"))
    chart = charts.plot(curves, "Predicted", "Values at or below", percent="y")
    note = "Each line should follow its dashed level, for low and high predictions alike."
    yield figure("Quantiles by the size of the prediction", note, chart)


def _predicts_median(task: Task, outputs: Outputs) -> bool:
    """Among several quantiles, `alpha` may have made another one the prediction."""
    if 0.5 not in task.levels:
        return task.quantiles == [0.5]
    return np.array_equal(outputs["prediction"], outputs["quantiles"][:, task.levels.index(0.5)])


def _by_prediction(rows: Sample, most: int) -> Groups:
    return Groups.by_size(rows.outputs["prediction"], rows.weights, _count(rows, most))


def _count(rows: Sample, most: int) -> int:
    return min(max(len(rows) // _GROUP_ROWS, 1), most)


def _middle_band(groups: Groups, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return groups.quantiles(values, 0.1), groups.quantiles(values, 0.9)


def _ranges(groups: Groups, values: np.ndarray) -> list[str]:
    return [" to ".join(dict.fromkeys(map(number, ends))) for ends in groups.ranges(values)]

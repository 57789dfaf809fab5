"""The section on the features: how much each matters, and how it moves the prediction."""

import numpy as np
import pandas as pd

from spark_hist_boost.cli.report import charts
from spark_hist_boost.cli.report.charts import Line
from spark_hist_boost.cli.report.gains import RISK, critical_value
from spark_hist_boost.cli.report.markup import (
    Content,
    Html,
    counted,
    figure,
    grid,
    listed,
    name,
    number,
    percent,
    tag,
)
from spark_hist_boost.cli.report.sample import Task
from spark_hist_boost.cli.report.segments import value_text

_MOST_BARS, _MOST_HARMFUL, _MOST_CATEGORIES, _MOST_LINES = 12, 3, 8, 3
_LEAST_RISE = 1e-5
_LARGEST_RISE = 100  # Beside a loss that is next to 0, a rise in percent says nothing.


def importance_figure(found: pd.DataFrame, *, wide: bool) -> Html | None:
    """Show the table of `permutationImportance`: its top, and the features that surely harm."""
    is_used = (found["importance"] != 0) | (found["standardError"] > 0)
    used, unused = found[is_used], found["featureName"][~is_used]
    if used.empty:
        return None
    # Among many features, some look harmful by chance.
    doubt = critical_value(RISK / len(used), max(found.attrs["rows"] - 1, 1))
    harmful = used[used["importance"] < -doubt * used["standardError"]][::-1]
    worst = harmful.index[:_MOST_HARMFUL]
    shown = used.loc[[*used.index.drop(worst)[: _MOST_BARS - len(worst)], *worst[::-1]]]
    base, loss = found.attrs["baseLoss"], found.attrs["loss"].replace("1 -", "shortfall in")
    is_relative = base > 0 and found["importance"].max() < _LARGEST_RISE * base
    scale, write = (base, _rough_percent) if is_relative else (1, number)
    names = list(map(name, shown["featureName"]))
    chart = charts.bars(
        names, shown["importance"] / scale, write, 2 * shown["standardError"] / scale
    )
    note: list[Content] = [
        f"How much the {loss} of {counted(found.attrs['rows'], 'test row')} rises when a "
        "feature is shuffled, with two standard errors. Grey is within chance."
    ]
    if len(shown) < len(used):
        note.append(f" These are {len(shown)} of {len(used):,} features.")
    if len(harmful):
        culprits = listed(list(map(name, harmful["featureName"])))
        note.append([" ", tag("b", "On these rows, the model is harmed by ", culprits, ".")])
    if len(unused):
        note.append([" Shuffling ", listed(list(map(name, unused))), " changes nothing."])
    return figure("Importance on held-out rows", note, chart, wide=wide)


def _rough_percent(share: float) -> str:
    return percent(share if abs(share) > _LEAST_RISE else 0)


def coefficient_figure(coefficients: dict[str, float]) -> Html:
    chart = charts.bars(list(map(name, coefficients)), list(coefficients.values()))
    note = "What a category, or one unit of a number, adds to the log-odds. The units may differ."
    return figure("The largest coefficients", note, chart)


def dependence_figures(task: Task, curves: list[pd.DataFrame]) -> Content:
    """Plot tables that have `value`, and then one output or one for each of `task.names`."""
    if not curves:
        return None
    title = tag("h3", "How the top features move the prediction")
    note = "The mean prediction if every test row had this value. It does not show a cause."
    plots = grid((_dependence(task, curve) for curve in curves), style="triples")
    return tag("div", title, tag("p", note), class_="lead"), plots


def _dependence(task: Task, curve: pd.DataFrame) -> Html:
    values, outputs = curve["value"], curve.to_numpy()[:, 1:].astype(float).T
    is_line = not curve.attrs["categorical"] and values.dtype.kind in "fM" and values.count() > 2
    is_share, moves = task.kind in ("classes", "labels"), np.ptp(outputs, axis=1)
    if task.kind == "targets":  # Their units may differ, so they cannot share an axis either.
        moves /= np.abs(outputs).mean(axis=1)
    moving = np.argsort(-moves, kind="stable")[: _MOST_LINES if is_line and is_share else 1]
    moving.sort()  # Few classes then keep their colours from plot to plot.
    names = [name(task.names[index]) if len(outputs) > 1 else None for index in moving]
    feature, axis = name(curve.attrs["feature"]), _output_title(task, names)
    first, write = outputs[moving[0]], percent if is_share else number
    if not is_line:
        shown = np.argsort(-first[:_MOST_CATEGORIES], kind="stable")
        chart = charts.bars([name(value_text(x)) for x in values[shown]], first[shown], write)
        return figure(
            feature, [axis, ", for the commonest values" * (len(shown) < len(first))], chart
        )
    known = values.notna().to_numpy()
    points = values[known]
    if points.dtype.kind == "M":
        points = points.dt.tz_localize(None)
    elif (points % 1 == 0).all() and points.abs().max() < 1e15:
        points = points.astype(int)
    lines = [
        Line(title if len(moving) > 1 else None, points.to_numpy(), outputs[index][known], style)
        for index, title, style in zip(moving, names, charts.STYLES, strict=False)
    ]
    has_gap = len(lines) == 1 and not known[-1]
    missing = f"Where it is missing: {write(first[-1])}" if has_gap else None
    return figure(feature, None, charts.plot(lines, missing, axis, percent="y" * is_share))


def _output_title(task: Task, shown: list[Html | None]) -> Content:
    one = shown[0] if len(shown) == 1 else None
    if task.kind in ("classes", "labels"):
        return ["Probability", [" of ", one] if one else None]
    if task.kind == "survival":
        return "Hazard ratio" if task.is_hazard else "Median time"
    return one or ("Score" if task.kind == "ranking" else "Prediction")

"""What a decision needs of the models that put rows in order: by their risk, or within a query."""

from collections.abc import Iterator

import numpy as np

from spark_hist_boost.cli.report import charts
from spark_hist_boost.cli.report.charts import Line
from spark_hist_boost.cli.report.comparison import Comparison
from spark_hist_boost.cli.report.markup import Content, Html, figure, number, percent, table
from spark_hist_boost.cli.report.sample import Groups, Sample, Task, quantile
from spark_hist_boost.losses.ranking import ndcg

_RISK_NAMES = {
    1: ["All rows"],
    2: ["Lower risk", "Higher risk"],
    3: ["Low risk", "Middle", "High risk"],
    4: ["Lowest risk", "Low", "High", "Highest risk"],
}
_GROUP_ROWS, _MOST_STEPS = 15, 300
_POSITIONS, _LISTED_POSITIONS = 10, (1, 3, 5, 10)
_GRADES = 5  # Queries are counted in this many ranges of their NDCG.


def survival_figures(task: Task, rows: Sample, label: Content) -> Iterator[Html]:
    """Yield what became of the rows in groups of rising predicted risk."""
    assert rows.events is not None
    predictions = rows.outputs["prediction"]
    count = min(max(len(rows) // _GROUP_ROWS, 2), max(_RISK_NAMES))
    groups = Groups.by_size(predictions if task.is_hazard else -predictions, rows.weights, count)
    horizon = quantile(rows.labels, rows.weights, 0.5)
    predicted, curves, lines = groups.quantiles(predictions, 0.5), [], []
    for code, title in enumerate(_RISK_NAMES[len(groups)]):
        members = groups.codes == code
        times, alive = kaplan_meier(
            rows.labels[members], rows.events[members], rows.weights[members]
        )
        style = charts.STYLES[(0, 2, 3, 1)[code * 3 // max(len(groups) - 1, 1)]]
        curves.append(Line(title, *_steps(times, alive), style, has_dots=False))
        halved = times[alive <= 0.5 + 1e-12]
        median = number(halved[0]) if len(halved) else f"over {number(times[-1])}"
        # A group whose last rows were lost earlier says nothing about that time.
        is_known = times[-1] >= horizon or not alive[-1]
        struck = 1 - alive[times.searchsorted(horizon, "right") - 1] if is_known else np.nan
        lines.append(
            [title, f"{members.sum():,}", number(predicted[code]), median, percent(struck)]
        )
    chart = charts.plot(curves, label, "Without an event", percent="y", zero=True)
    note = "Rows in groups by their predicted risk. The further apart the curves, the better."
    yield figure("Survival by predicted risk", note, chart)
    output = "Predicted hazard ratio" if task.is_hazard else "Predicted median"
    heads = "Group", "Rows", output, "Actual median", f"Events by {number(horizon)}"
    note = (
        f"{percent(rows.mean(rows.events))} of the rows had their event. The others count for as "
        "long as they were observed (Kaplan-Meier)."
    )
    yield figure("What happened in each group", note, table(heads, lines))


def kaplan_meier(
    times: np.ndarray, events: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return 0 and the distinct times, and the share without an event just after each."""
    distinct, codes = np.unique(times, return_inverse=True)
    groups = Groups(codes, weights)
    at_risk = groups.weights[::-1].cumsum()[::-1]
    return np.append(0, distinct), np.append(1, np.cumprod(1 - groups.sums(events) / at_risk))


def ranking_figures(test: Comparison) -> Iterator[Html]:
    """Yield how good the first places are, beside those of a random order."""
    rows = test.rows
    assert rows.queries is not None
    sizes, starts, scores = np.diff(rows.queries), rows.queries[:-1], rows.outputs["prediction"]
    weights = np.add.reduceat(rows.weights, starts) / sizes
    depths = np.arange(1, min(sizes.max(), _POSITIONS) + 1)
    ours, theirs = (
        [np.average(ndcg(x, rows.truth, depth), weights=weights) for depth in depths]
        for x in (scores, np.zeros(len(rows)))
    )
    lines = [Line("Model", depths, ours), Line("Random order", depths, theirs, "guide")]
    note = f"The mean of {len(sizes):,} queries, where 1 is the ideal order."
    yield figure("Quality of the first places", note, charts.plot(lines, "Places counted", "NDCG"))

    queries = np.arange(len(sizes)).repeat(sizes)
    places = np.arange(len(rows)) - starts[queries]
    # Rows with equal scores lie in the order of their hashes, so ties fall as chance would have it.
    ranked, ideal = (rows.labels[np.lexsort((-x, queries))] for x in (scores, rows.labels))
    random = (np.add.reduceat(rows.labels, starts) / sizes)[queries]
    by_place = Groups(np.where(places < len(depths), places, -1), weights[queries])
    lines = [
        Line("Model", depths, by_place.means(ranked)),
        Line("Ideal", depths, by_place.means(ideal), "third"),
        Line("Random order", depths, by_place.means(random), "guide"),
    ]
    note = "The label of the row that the model puts in each place."
    yield figure("Relevance by place", note, charts.plot(lines, "Place", "Mean label", zero=True))

    if (ranked != ideal[starts][queries]).any():
        yield _best_rows(ranked == ideal[starts][queries], places, rows.queries, weights, depths)

    grades = (ndcg(scores, rows.truth, _POSITIONS) * _GRADES).astype(int).clip(max=_GRADES - 1)
    shares = Groups(grades, weights, _GRADES).weights[::-1] / weights.sum()
    ranges = [f"{step / _GRADES:g} to {(step + 1) / _GRADES:g}" for step in range(_GRADES)][::-1]
    note = f"The share of the queries by their own NDCG@{_POSITIONS}."
    yield figure("How the queries differ", note, charts.bars(ranges, shares, percent))


def _best_rows(
    is_best: np.ndarray,
    places: np.ndarray,
    bounds: np.ndarray,
    weights: np.ndarray,
    depths: np.ndarray,
) -> Html:
    """`is_best` says of the ranked rows whether they have their query's highest label."""
    sizes, bests = np.diff(bounds), np.add.reduceat(is_best, bounds[:-1])
    first = np.minimum.reduceat(np.where(is_best, places, len(places)), bounds[:-1])
    differ, missed_by_chance, lines = bests < sizes, np.ones(len(sizes)), []
    for depth in depths:
        missed_by_chance *= np.maximum(1 - bests / np.maximum(sizes - depth + 1, 1), 0)
        if depth in _LISTED_POSITIONS:
            found = first < depth, 1 - missed_by_chance
            shares = (percent(np.average(x, weights=weights * differ)) for x in found)
            lines.append(["First place" if depth == 1 else f"First {depth}", *shares])
    note = (
        "How often these places hold a row with the query's highest label, in the "
        f"{differ.sum():,} queries whose labels differ."
    )
    return figure(
        "How soon the best row comes", note, table(["Places", "Model", "Random order"], lines)
    )


def _steps(times: np.ndarray, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    kept = np.unique(np.linspace(0, len(times) - 1, _MOST_STEPS).round().astype(int))
    return times[kept].repeat(2)[1:], heights[kept].repeat(2)[:-1]

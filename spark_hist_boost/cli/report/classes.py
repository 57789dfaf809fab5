"""What a decision needs of a classifier: its mistakes, and what each threshold would bring."""

from collections.abc import Iterator

import numpy as np

from spark_hist_boost.cli.report import charts
from spark_hist_boost.cli.report.charts import Line
from spark_hist_boost.cli.report.markup import (
    UNDEFINED,
    Content,
    Html,
    exact,
    figure,
    name,
    number,
    percent,
    table,
    tag,
    with_note,
)
from spark_hist_boost.cli.report.sample import Groups, Sample, Task, quantile

_FLAGGED = 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75  # The thresholds flag about these shares.
_ANSWERED = 0.1, 0.25, 0.5, 0.75, 0.9
_MOST_IN_MATRIX, _MOST_LISTED, _MOST_MIXED_UP = 10, 30, 8
_HEAD_LETTERS = 22  # If the classes' names are longer together, numbers head the matrix's columns.
_MOST_COUNTED = 3  # A matrix of more classes has room only for percentages.
_CALIBRATION_GROUPS, _GROUP_ROWS = 10, 30
_THRESHOLD_HEADS = "Threshold", "Flagged", "Precision", "Recall", "Lift"


def class_figures(task: Task, rows: Sample) -> Iterator[Html]:
    """Yield the figures for two classes or more."""
    probabilities = rows.outputs["probability"]
    if task.is_binary:
        scores, hits = probabilities[:, 1], rows.labels == 1
        yield confusion(task, rows)
        yield thresholds(task, rows)
        if hits.any():
            yield _gains(rows, scores, hits)
        yield _calibration(rows, scores, hits, "Actual share of cases")
        return
    likeliest = probabilities.argmax(axis=1)
    scores, hits = probabilities.max(axis=1), rows.labels == likeliest
    yield confusion(task, rows)
    yield _confidence(rows, scores, likeliest)
    if len(task.names) > _MOST_IN_MATRIX:
        yield _mixed_up(task, rows)
    yield _calibration(rows, scores, hits, "Rows whose likeliest class is right")
    yield _by_class(task, rows)


def confusion(task: Task, rows: Sample) -> Html:
    """Cross the actual classes with the predicted ones. Rare classes are counted together."""
    shown = _commonest(task, rows, _MOST_IN_MATRIX)
    places = np.full(len(task.names) + 1, len(shown))  # The last is for labels of no class.
    places[shown] = range(len(shown))
    actual, predicted = (places[x.astype(int)] for x in (rows.labels, rows.outputs["prediction"]))
    size = int(max(actual.max(), predicted.max(), len(shown) - 1)) + 1
    cells = Groups(actual * size + predicted, rows.weights, size * size)
    counts, weights = cells.sizes.reshape(size, size), cells.weights.reshape(size, size)
    shares = weights / weights.sum(axis=1, keepdims=True)
    names = [*(task.names[index] for index in shown), "others"][:size]
    is_numbered = sum(map(len, names)) > _HEAD_LETTERS
    heads = [str(place + 1) for place in range(size)] if is_numbered else names

    def cell(row: int, column: int) -> Html:
        count, share = f"{counts[row, column]:,}", shares[row, column]
        content: Content = with_note(count, percent(share))
        if size > _MOST_COUNTED:
            content = f"{100 * share:.0f}" if counts[row, column] else "\N{MIDDLE DOT}"
        colour = "--second" if row != column else "--first" if row < len(shown) else "--grey"
        shade = f"background:rgb(var({colour})/{0.55 * np.nan_to_num(share) ** 0.7:.2f})"
        return tag("td", content, style=shade, title=f"{count} rows")

    lines = (
        tag(
            "tr",
            tag("th", f"{row + 1}.\N{NO-BREAK SPACE}" * is_numbered, name(names[row]), scope="row"),
            (cell(row, column) for column in range(size)),
        )
        for row in range(size)
    )
    head = (
        tag("tr", tag("td"), tag("th", "Predicted", colspan=size)),
        tag("tr", tag("th", "Actual"), (tag("th", name(one), scope="col") for one in heads)),
    )
    style = "matrix dense" if size > _MOST_COUNTED else "matrix"
    note = "The rows of each actual class, by what the model predicts for them"
    note += ", in percent." if size > _MOST_COUNTED else "."
    return figure(
        "Confusion matrix",
        note,
        tag("table", tag("thead", head), tag("tbody", lines), class_=style),
    )


def thresholds(task: Task, rows: Sample) -> Html:
    """List what it brings to act on the rows above each of some thresholds, for two classes."""
    scores, hits = rows.outputs["probability"][:, 1], rows.labels == 1
    rates = np.full(len(rows), rows.mean(hits))
    lines = _threshold_lines(rows, scores, [0.5, *_cuts(rows, scores, _FLAGGED)], hits, hits, rates)
    note = [
        "A case is a row of the class ",
        tag("b", name(task.names[1])),
        ". Flag the rows whose probability reaches the threshold: precision is the share of those "
        "that are cases, and recall the share of all cases that are found. Lift is the precision "
        f"over the {percent(rates[0])} of a random choice.",
    ]
    return figure("Choosing a threshold", note, table(_THRESHOLD_HEADS, lines))


def _precision_and_recall(rows: Sample, index: int) -> tuple[float, float, float]:
    """Return a class's share of the rows, and the precision and recall of predicting it."""
    actual, predicted = rows.labels == index, rows.outputs["prediction"] == index
    right = np.float64(rows.mean(actual & predicted))
    return rows.mean(actual), right / rows.mean(predicted), right / rows.mean(actual)


def _lift_text(lift: float) -> str:
    return f"{number(lift)}\N{MULTIPLICATION SIGN}" if np.isfinite(lift) else UNDEFINED


def _confidence(rows: Sample, scores: np.ndarray, likeliest: np.ndarray) -> Html:
    classes = Groups(rows.labels.astype(int), rows.weights, rows.outputs["probability"].shape[1])
    rates = classes.weights[likeliest] / rows.weights.sum()
    cuts, hits = [0.0, *_cuts(rows, scores, _ANSWERED)], rows.labels == likeliest
    lines = _threshold_lines(rows, scores, cuts, hits, np.ones(len(rows), bool), rates)
    note = (
        "Flag a row as its likeliest class only if that has at least this probability. Precision "
        "is the share of those rows that are right, and recall is their share of all rows. Lift is "
        "the precision over that of the same answers for random rows."
    )
    return figure("Choosing a threshold", note, table(_THRESHOLD_HEADS, lines))


def _cuts(rows: Sample, scores: np.ndarray, shares: tuple[float, ...]) -> Iterator[float]:
    """Yield round thresholds that flag about these shares of the rows."""
    for share in shares:
        cut = -quantile(-scores, rows.weights, share)
        # Two digits count, of the distance to whichever of 0 and 1 is nearer.
        digits = min(1 - int(np.floor(np.log10(max(min(cut, 1 - cut), 1e-9)))), 6)
        yield float(np.floor(cut * 10**digits) / 10**digits)


def _threshold_lines(
    rows: Sample,
    scores: np.ndarray,
    cuts: list[float],
    hits: np.ndarray,
    wanted: np.ndarray,
    rates: np.ndarray,
) -> Iterator[list[str]]:
    """`hits` are right if flagged, `wanted` are to be found, and `rates` are chance's precision."""
    earlier = 0
    for cut in sorted(cuts, reverse=True):
        flagged = scores >= cut
        if flagged.sum() > earlier:
            earlier, right = flagged.sum(), np.float64(rows.mean(flagged & hits))
            shares = rows.mean(flagged), right / rows.mean(flagged), right / rows.mean(wanted)
            yield [
                exact(cut),
                *map(percent, shares),
                _lift_text(right / rows.mean(flagged * rates)),
            ]


def _gains(rows: Sample, scores: np.ndarray, hits: np.ndarray) -> Html:
    ranks = Groups.by_size(-scores, rows.weights, 200)
    flagged, found = (np.append(0, x.cumsum() / x.sum()) for x in (ranks.weights, ranks.sums(hits)))
    lines = [Line("Model", flagged, found), Line("Random choice", [0, 1.0], [0, 1.0], "guide")]
    chart = charts.plot(lines, "Rows flagged, likeliest first", "Cases found", percent="xy")
    tenth = percent(np.interp(0.1, flagged, found))
    note = f"The likeliest tenth of the rows holds {tenth} of all cases."
    return figure("Cases found for the effort", note, chart)


def _calibration(rows: Sample, scores: np.ndarray, hits: np.ndarray, title: Content) -> Html:
    count = min(max(len(rows) // _GROUP_ROWS, 2), _CALIBRATION_GROUPS)
    groups = Groups.by_size(scores, rows.weights, count)
    expected, observed = groups.means(scores), groups.means(hits)
    ends = np.array([min(expected.min(), observed.min()), max(expected.max(), observed.max())])
    lines = [Line("Model", expected, observed), Line("Ideal", ends, ends, "guide")]
    chart = charts.plot(lines, "Predicted probability", title, percent="xy")
    note = (
        f"It expects {percent(rows.mean(scores))} on average, and {percent(rows.mean(hits))} "
        "happened."
    )
    return figure("Can the probabilities be trusted?", note, chart)


def _by_class(task: Task, rows: Sample) -> Html:
    lines = []
    for index in _commonest(task, rows, _MOST_LISTED):
        share, precision, recall = _precision_and_recall(rows, index)
        shares = map(percent, (share, precision, recall))
        lines.append([name(task.names[index]), *shares, _lift_text(precision / np.float64(share))])
    note = (
        "Precision is how often it is right to predict the class, and recall how much of it is "
        "found."
    )
    if len(lines) < len(task.names):
        note += f" These are the {len(lines)} commonest of {len(task.names):,} classes."
    body = table(["Class", "Rows", "Precision", "Recall", "Lift"], lines)
    return figure("Each class", note, body, wide=len(task.names) > _MOST_IN_MATRIX)


def _mixed_up(task: Task, rows: Sample) -> Html:
    actual, predicted = rows.labels.astype(int), rows.outputs["prediction"].astype(int)
    is_wrong = (actual != predicted) & (actual >= 0)
    pairs, counts = np.unique(
        np.column_stack([actual, predicted])[is_wrong], axis=0, return_counts=True
    )
    lines = [
        [
            [name(task.names[pairs[at, 0]]), " taken for ", name(task.names[pairs[at, 1]])],
            f"{counts[at]:,}",
        ]
        for at in np.argsort(-counts, kind="stable")[:_MOST_MIXED_UP]
    ]
    note = f"Of {is_wrong.sum():,} mistakes in all."
    return figure("The commonest mistakes", note, table(["Mistake", "Rows"], lines))


def _commonest(task: Task, rows: Sample, most: int) -> np.ndarray:
    """Return the indices of the commonest classes, in their own order."""
    weights = Groups(rows.labels.astype(int), rows.weights, len(task.names)).weights
    return np.sort(np.argsort(-weights, kind="stable")[:most])

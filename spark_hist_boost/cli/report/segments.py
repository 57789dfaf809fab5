"""The segments of the test rows in which a model does worst.

A segment is one category of a feature, a range of its values, or its missing values. Among hundreds
of them, some are bad by chance. So one is listed only if it is worse than the other rows by more
than chance would make any of them, and those with the largest certain excess go first.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from spark_hist_boost.cli.report.gains import RISK, Terms, critical_value, stretches_of
from spark_hist_boost.cli.report.markup import exact
from spark_hist_boost.cli.report.sample import Groups

_RANGES, _FEW_VALUES = 5, 12  # A feature with more values is cut into ranges.
_FEWEST_UNITS, _LEAST_SHARE = 30, 0.01
_LEAST_EXCESS = 0.05  # Less than this share of the overall loss, or shortfall, is of no interest.
_SAME_ROWS = 0.8  # Two segments with this share of their rows in common say the same.
_MOST_LISTED, _MOST_PER_FEATURE = 6, 2


class Segment(NamedTuple):
    """Some rows or queries, and their metric."""

    feature: str
    values: str
    share: float  # of all rows, by weight
    model: float
    constant: float
    excess: float  # The loss exceeds that of the other rows by at least this much.
    members: np.ndarray


def worst_segments(
    terms: Terms, columns: pd.DataFrame, times: np.ndarray | None = None
) -> tuple[list[Segment], int]:
    """Return the segments that are surely worse than the rest, and how many were compared.

    `times` are as for a gain. One stormy week then does not make its days a segment.
    """
    total = len(terms.weights)
    fewest = max(_FEWEST_UNITS, _LEAST_SHARE * total)
    divisions = {name: _divide(columns[name], terms.weights, fewest) for name in columns}
    is_compared = {
        name: (groups.sizes >= fewest) & (total - groups.sizes >= fewest)
        for name, groups in divisions.items()
    }
    compared = int(sum(chosen.sum() for chosen in is_compared.values()))
    risk, stretches = RISK / max(compared, 1), stretches_of(times)
    found = [
        segment
        for name, groups in divisions.items()
        for segment in _worse(terms, columns[name], groups, is_compared[name], risk, stretches)
    ]
    listed: list[Segment] = []
    for segment in sorted(found, key=lambda one: (one.share - 1) * one.excess):
        is_new = all(_overlap(segment.members, other.members) < _SAME_ROWS for other in listed)
        siblings = sum(other.feature == segment.feature for other in listed)
        if is_new and siblings < _MOST_PER_FEATURE and len(listed) < _MOST_LISTED:
            listed.append(segment)
    return sorted(listed, key=lambda one: one.model, reverse=terms.is_loss), compared


def value_text(value: Any, *, is_rounded: bool = False) -> str:
    """Write a feature's value. Where `is_rounded`, a time loses its hour and a number digits."""
    if pd.isna(value):
        return "missing"
    if isinstance(value, pd.Timestamp | np.datetime64):
        day, _, time = str(pd.Timestamp(value).floor("s")).partition(" ")
        return day if is_rounded or time == "00:00:00" else f"{day} {time}"
    if is_rounded and isinstance(value, float) and value % 1:
        value = float(f"{value:.{max(len(f'{abs(value):.0f}') + 1, 3)}g}")
    return exact(value.item() if isinstance(value, np.bool_) else value)


def _divide(values: pd.Series, weights: np.ndarray, fewest: float) -> Groups:
    """Return a feature's segments. The last has the missing values, and may be empty."""
    if values.dtype.kind in "fiuM" and values.nunique() > _FEW_VALUES:
        codes = Groups.by_size(values.to_numpy(), weights, _RANGES).codes
    else:
        sizes = values.value_counts()
        codes = pd.Index(sorted(sizes.index[sizes >= fewest])).get_indexer(values)
    missing = codes.max(initial=-1) + 1
    return Groups(np.where(values.isna(), missing, codes), weights)


def _worse(
    terms: Terms,
    values: pd.Series,
    groups: Groups,
    is_compared: np.ndarray,
    risk: float,
    stretches: Groups | None,
) -> Iterator[Segment]:
    """Test each group's loss against that of all other rows.

    Where terms count pairs, a row's effect on its partners is the same on both sides, and cancels.
    """
    losses, weights = terms.model if terms.is_loss else 1 - terms.model, terms.weights
    overall = np.average(losses, weights=weights)
    spread = np.average(np.square(losses - overall), weights=weights)
    ours, theirs = terms.values(groups)
    for code in np.flatnonzero(is_compared & (groups.means(losses) > overall)):
        members = groups.codes == code
        inside, outside = (_mean(losses[x], weights[x], spread) for x in (members, ~members))
        freedom = max(min(inside.rows, outside.rows) - 1, 1)
        margin = critical_value(risk, freedom) * np.sqrt(inside.variance + outside.variance)
        if stretches is not None:
            influences = np.empty(len(losses))
            influences[members], influences[~members] = inside.influences, -outside.influences
            seen = min(int(np.count_nonzero(stretches.sums(x))) for x in (members, ~members))
            error = np.linalg.norm(stretches.sums(influences)) * np.sqrt(seen / max(seen - 1, 1))
            margin = max(margin, critical_value(risk, seen - 1) * error if seen > 1 else np.inf)
        excess = inside.value - outside.value - float(margin)
        if excess > 0 and inside.value > (1 + _LEAST_EXCESS) * overall:
            share = groups.weights[code] / weights.sum()
            text = _describe(values[members])
            yield Segment(str(values.name), text, share, ours[code], theirs[code], excess, members)


class _Mean(NamedTuple):
    value: float
    variance: float
    rows: float  # as many as would say as much with equal weights
    influences: np.ndarray  # each row's part in the value's error


def _mean(losses: np.ndarray, weights: np.ndarray, spread: float) -> _Mean:
    """Rows that happen to be alike must not look certain, so `spread` is their least variance."""
    shares = weights / weights.sum()
    mean, rows = shares @ losses, 1 / (shares @ shares)
    influences = shares * (losses - mean)
    return _Mean(mean, max(influences @ influences, spread / rows), rows, influences)


def _describe(values: pd.Series) -> str:
    if values.nunique() < 2:
        return value_text(values.iloc[0])
    ends = values.min(), values.max()
    low, high = (value_text(end, is_rounded=True) for end in ends)
    return " to ".join((low, high) if low != high else map(value_text, ends))


def _overlap(one: np.ndarray, other: np.ndarray) -> float:
    return (one & other).sum() / (one | other).sum()

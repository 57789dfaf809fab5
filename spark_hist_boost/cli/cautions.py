"""Warnings of columns that would make a model look better than it is."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

import numpy as np
import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.console import warn
from spark_hist_boost.cli.holdout import sampled
from spark_hist_boost.cli.io.table import Kind, kind_of
from spark_hist_boost.cli.names import column
from spark_hist_boost.cli.tasks import Task
from spark_hist_boost.spark.compat import to_arrow

_SAMPLE_ROWS, _SAMPLE_CELLS, _FEWEST_ROWS = 10_000, 2_000_000, 50
_EXPLAINED_BY_A_LEAK = 0.9
_GROUPS = 64
_NOTABLE_SHARE = 0.01


def warn_of_features(
    rows: DataFrame, features: list[str], label: str, task: Task, total: int
) -> list[str]:
    kinds = {name: kind_of(rows.schema[name].dataType) for name in [*features, label]}
    plain = [name for name in kinds if kinds[name] in (Kind.NUMBER, Kind.BOOLEAN, Kind.TEXT)]
    if plain == [label] or total < _FEWEST_ROWS:
        return []
    size = min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(plain) + _FEWEST_ROWS)
    values = (column(n).cast("string" if kinds[n] is Kind.TEXT else "double") for n in plain)
    sample = to_arrow(sampled(rows.select(*values).toDF(*plain), size)).to_pandas()
    labels = sample.pop(label)
    target = pd.get_dummies(labels, dtype=float) if task.is_classification else labels.to_frame()
    problems = ((name, _problem(own, target)) for name, own in sample.items())
    return [warn(f"{name!r} {problem}") for name, problem in problems if problem]


def _problem(values: pd.Series, target: pd.DataFrame) -> str | None:
    if (explained := _explained(values, target)) > _EXPLAINED_BY_A_LEAK:
        return (
            f"alone explains {explained:.0%} of the label, and may be a leak. "
            "If it is not known when you predict, --drop it"
        )
    if values.dtype == object:
        words = sorted(values.dropna().unique(), key=str.lower)
        for one, other in pairwise(words):
            if one.lower() == other.lower():
                return f"has {one!r} and {other!r}, which count as two categories"
    return None


def _explained(values: pd.Series, target: pd.DataFrame) -> float:
    """R² of the group means of one half of the rows, on the other half."""
    if values.dtype != object and values.nunique() > _GROUPS:
        values = values.rank(pct=True) * min(_GROUPS, len(values) // 10) // 1
    groups = pd.factorize(values, use_na_sentinel=False)[0]
    means = target[::2].groupby(groups[::2]).mean().reindex(groups[1::2]).fillna(target.mean())
    held = target[1::2].to_numpy()
    spread = np.square(held - held.mean(axis=0)).sum()
    return 1 - np.square(held - means.to_numpy()).sum() / spread if spread else 0.0


def time_ranges(rows: DataFrame, features: list[str]) -> dict[str, list[float]]:
    names = [name for name in features if kind_of(rows.schema[name].dataType) is Kind.TIME]
    ends = [F.array(F.min(_seconds(name)), F.max(_seconds(name))) for name in names]
    found = rows.agg(*ends).collect()[0] if names else []
    return {name: own for name, own in zip(names, found, strict=True) if None not in own}


def warn_of_times(rows: DataFrame, ranges: dict[str, list[float]], subject: str) -> list[str]:
    outside = [F.avg((~_seconds(name).between(*own)).cast("int")) for name, own in ranges.items()]
    shares = rows.agg(*outside).collect()[0] if ranges else []
    return [
        warn(
            f"{name!r} lies outside the training range ({_day(first)} to {_day(last)}) in "
            f"{share:.0%} of the {subject}. Trees treat those as the nearest time they saw, so a "
            "model trained with --drop for it may do better"
        )
        for (name, (first, last)), share in zip(ranges.items(), shares, strict=True)
        if share and share > _NOTABLE_SHARE
    ]


def _seconds(name: str) -> Column:
    return column(name).cast("timestamp").cast("double")


def _day(seconds: float) -> str:
    return str((datetime.fromtimestamp(0, UTC) + timedelta(seconds=seconds)).date())

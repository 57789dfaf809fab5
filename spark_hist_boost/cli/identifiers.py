"""Finding the columns that only name their rows: row numbers, ids and unique text.

A new row has a new id, so nothing that a model learns from one holds later. Worse, in a file that
is sorted by its label, the row number gives the label away to the test as well.

Text is an id if it differs in nearly every row. Whole numbers that do so may still be amounts, so
they must also have an id's name, or count the rows: lie so close that amounts would have repeated.
A sample names the suspects, and all rows decide.
"""

import re
import shlex
from dataclasses import replace
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.features import Features
from spark_hist_boost.cli.holdout import sampled
from spark_hist_boost.cli.io.table import Kind, kind_of
from spark_hist_boost.cli.names import TIME_NAME, column, listing
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.compat import to_arrow

_SAMPLE_ROWS = 1000
_SUSPECT, _UNIQUE = 0.96, 0.98  # shares of distinct values, in the sample and in all rows
# Fewer values could all differ by chance, or be the steps of a scale that the rows repeat.
_FEWEST_NAMED, _FEWEST, _FEWEST_REPEATED = 10, 50, 500
_WIDEST_STEP = 10  # of a counter, on average: a filter leaves gaps
_ID_NAME = re.compile(
    r"(\b|_)(?i:id|key|idx|no|nr|number|seq|serial)$|[a-z]I[dD]$|^(?i:id)(\b|_)"
    r"|^(?i:index|row|row_?(id|num|number)|unnamed: 0|__index_level_0__|#)$"
)
_NAMING_FEATURES = ("categoricalFeatures", "monotoneConstraints", "interactionConstraints")


def without_ids(
    rows: DataFrame, features: Features, label: str, options: TrainOptions, has_header: bool
) -> Features:
    """A column stays if the user named it as a feature in any way."""
    if features.is_vector or not features.columns or "featuresCols" in options.set:
        return features
    mentioned = {param: _mentions(options.set.get(param) or []) for param in _NAMING_FEATURES}
    kept = [*options.keep, *(own for listed in mentioned.values() for own in listed)]
    named = {name for name in features.columns if _ID_NAME.search(name)}
    named |= {"_c0"} if has_header else set()  # pandas and R leave their index's heading blank
    kinds = {name: kind_of(rows.schema[name].dataType) for name in features.columns}
    sample, total = _sample(rows, [*kinds, label]), rows.count()
    ids = [
        name
        for name, kind in kinds.items()
        if name.lower() not in (str(own).lower() for own in kept)
        and _is_suspect(sample[name].dropna(), kind, name in named, total)
        and _is_id(rows, name, name in named, [*kinds, label], options)
    ]
    others = sample.drop(columns=[*ids, label])
    if (others.nunique(dropna=False) <= 1).all():  # a lone counter is the x of a curve
        ids = [name for name in ids if name in named or kinds[name] is Kind.TEXT]
    for param, listed in mentioned.items():
        if ids and any(isinstance(own, int) for own in listed):
            raise InputError(
                f"{param} counts the features, but ids are left out of them: pass "
                f"--drop or --keep for {listing(ids)}, or give the features by name"
            )
    remedy = f"--keep {shlex.quote(','.join(ids))}"
    reason = f"row numbers or unique text (to train on them, pass {remedy})"
    return replace(
        features,
        columns=[name for name in features.columns if name not in ids],
        left_out=features.left_out | dict.fromkeys(ids, reason),
    )


def _mentions(value: Any) -> list[str | int]:
    """The names and slots in a param: a list, a list of lists, or a dict by feature."""
    if isinstance(value, list | dict):
        return [own for item in value for own in _mentions(item)]
    return [value]


def _sample(rows: DataFrame, names: list[str]) -> pd.DataFrame:
    """Distinct rows, with numbers as floats and all else as text."""
    is_number = {name: kind_of(rows.schema[name].dataType) is Kind.NUMBER for name in names}
    values = (column(name).cast("double" if is_number[name] else "string") for name in names)
    chosen = sampled(rows, _SAMPLE_ROWS).select(*values).toDF(*names)
    return to_arrow(chosen).to_pandas().drop_duplicates()


def _is_suspect(values: pd.Series, kind: Kind, is_named: bool, total: int) -> bool:
    """`values` are those of a sample from `total` rows."""
    if values.empty or values.nunique() < _SUSPECT * len(values):
        return False
    if kind is not Kind.NUMBER:
        return kind is Kind.TEXT
    could_count = values.max() - values.min() < _WIDEST_STEP * total
    return bool((values % 1 == 0).all() and (could_count or is_named))


def _is_id(
    rows: DataFrame, name: str, is_named: bool, compared: list[str], options: TrainOptions
) -> bool:
    """Rows that are equal in all of `compared` count once, since a copy has its original's id."""
    value, is_text = column(name), kind_of(rows.schema[name].dataType) is Kind.TEXT
    present = rows.where(value.isNotNull() if is_text else value.isNotNull() & ~F.isnan(value))
    number = F.lit(0.0) if is_text else value.cast("double")
    count, distinct, distinct_rows, span = present.agg(
        F.count("*"),
        F.count_distinct(value),
        F.count_distinct(F.xxhash64(*map(column, compared))),
        F.max(number) - F.min(number),
    ).collect()[0]
    is_unique = distinct >= _UNIQUE * count
    fewest = _FEWEST_NAMED if is_named else _FEWEST
    if not is_unique:
        fewest = _FEWEST if is_named else _FEWEST_REPEATED
    if distinct < max(fewest, _UNIQUE * distinct_rows):
        return False
    if is_text:
        return is_unique or is_named
    is_time = TIME_NAME.search(name) or name in options.named_times.values()
    widest_step = min(max(distinct / _FEWEST, 2), _WIDEST_STEP)
    return is_named or (span < widest_step * distinct and not is_time)

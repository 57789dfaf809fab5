"""Choosing the columns that the model learns from.

`choose_features` goes by names and types. `without_ids` then looks at the values, and leaves out
row numbers, ids and unique text. A new row has a new id, so nothing learnt from one holds later.
Worse, in a file that is sorted by its label, the row number leaks the label into the test as well.

Text is an id if it differs in nearly every row. Whole numbers that do so may still be amounts, so
they must also have an id's name, or count the rows: lie so close that amounts would have repeated.
A sample finds the candidates, and all rows decide.
"""

import re
import shlex
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.columns import TIME_NAME, Kind, column, columns_read, kinds_of, listing
from spark_hist_boost.cli.holdout import sample_rows
from spark_hist_boost.cli.io.table import Table
from spark_hist_boost.cli.job import say
from spark_hist_boost.cli.labels import Label
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.compat import to_arrow

_SCALARS = (Kind.NUMBER, Kind.BOOLEAN, Kind.TEXT, Kind.TIME)
_SAMPLE_ROWS = 1000
_UNIQUE_IN_SAMPLE, _UNIQUE = 0.96, 0.98  # the shares of distinct values that an id reaches
# Fewer distinct values could all differ by chance, or be the steps of a scale that the rows repeat.
_MIN_IDS_NAMED, _MIN_IDS, _MIN_IDS_REPEATED = 10, 50, 500
_MAX_COUNTER_STEP = 10  # This is an average, since a filter leaves gaps in a counter.
_ID_NAME = re.compile(
    r"(\b|_)(?i:id|key|idx|no|nr|number|seq|serial)$|[a-z]I[dD]$|^(?i:id)(\b|_)"
    r"|^(?i:index|row|row_?(id|num|number)|unnamed: 0|__index_level_0__|#)$"
)
_FEATURE_PARAMS = ("categoricalFeatures", "monotoneConstraints", "interactionConstraints")


@dataclass(frozen=True)
class Features:
    """The feature columns, and the reason why each other column is left out."""

    columns: list[str]
    is_vector: bool  # If so, there is one column.
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def params(self) -> dict[str, Any]:
        if self.is_vector:
            return {"featuresCol": self.columns[0]}
        return {"featuresCols": self.columns}


def choose_features(table: Table, label: Label, options: TrainOptions) -> Features:
    """Choose the features by the columns' names and types alone."""
    reasons = dict.fromkeys(options.drop, "dropped")
    reasons |= {name: f"the {role}" for role, name in options.side_columns.items()}
    if text := options.validation_condition:
        read = columns_read(table.rows.sparkSession, text, table.rows.columns, "the validation")
        reasons |= dict.fromkeys(read, "marks the validation rows")
    reasons |= dict.fromkeys(label.sources, "read by the label")
    reasons |= dict.fromkeys(label.event.sources if label.event else (), "read by the event")
    usable = {name: kind for name, kind in table.kinds.items() if name not in reasons}
    chosen, is_vector = _select_features(usable, options.set)
    if others := [name for name in chosen if name not in usable]:
        problem = f"{others[0]!r} cannot be a feature"
        raise InputError(f"{problem}: the columns that can are {listing(usable)}")
    for name in usable.keys() - chosen:
        unfit = f"holds {usable[name].value}"
        reasons[name] = "not among the chosen features" if usable[name] in _SCALARS else unfit
    return Features(chosen, is_vector, reasons)


def without_ids(
    rows: DataFrame, features: Features, label: str, options: TrainOptions, has_header: bool
) -> Features:
    """Leave ids out of the features, except those that the user named as features in any way."""
    if features.is_vector or not features.columns or "featuresCols" in options.set:
        return features
    mentions = {param: _flatten(options.set.get(param) or []) for param in _FEATURE_PARAMS}
    kept = {str(name).lower() for name in _flatten([options.keep, *mentions.values()])}
    named = {name for name in features.columns if _ID_NAME.search(name)}
    named |= {"_c0"} if has_header else set()  # pandas and R leave their index's heading blank.
    kinds, compared = kinds_of(rows), [*features.columns, label]
    values = (column(n).cast("double" if kinds[n] is Kind.NUMBER else "string") for n in compared)
    sampled = sample_rows(rows, _SAMPLE_ROWS).select(*values).toDF(*compared)
    sample, total = to_arrow(sampled).to_pandas().drop_duplicates(), rows.count()
    ids = [
        name
        for name in features.columns
        if name.lower() not in kept
        and _may_be_id(sample[name].dropna(), kinds[name], name in named, total)
        and _is_id(rows, name, name in named, compared, options)
    ]
    others = sample.drop(columns=[*ids, label])
    if (others.nunique(dropna=False) <= 1).all():  # A lone counter is the x of a curve.
        ids = [name for name in ids if name in named or kinds[name] is Kind.TEXT]
    for param, listed in mentions.items():
        if ids and any(isinstance(feature, int) for feature in listed):
            raise InputError(
                f"{param} counts the features, but ids are left out of them: pass "
                f"--drop or --keep for {listing(ids)}, or give the features by name"
            )
    remedy = f"--keep {shlex.quote(','.join(ids))}"
    reasons = dict.fromkeys(ids, f"row numbers or unique text (to train on them, pass {remedy})")
    remaining = [name for name in features.columns if name not in ids]
    return Features(remaining, is_vector=False, left_out=features.left_out | reasons)


def account_for_columns(table: Table, features: Features) -> None:
    """Print what becomes of every column, and refuse a run that has no feature."""
    kinds, reasons = table.kinds, features.left_out
    for kind in Kind:
        if names := [name for name in features.columns if kinds[name] is kind]:
            say(f"Features, {kind.value}: {listing(names)}")
    for reason in dict.fromkeys(reasons[name] for name in kinds if name in reasons):
        say(f"Left out, {reason}: {listing([n for n in kinds if reasons.get(n) == reason])}")
    if not features.columns:
        raise InputError("no column is left to learn from")


def _select_features(usable: dict[str, Kind], params: dict[str, Any]) -> tuple[list[str], bool]:
    """Return the columns that the params name or the types suggest, and if they are one vector."""
    if "featuresCols" in params:
        return list(params["featuresCols"]), False
    if "featuresCol" in params:
        return [params["featuresCol"]], True
    scalars = [name for name, kind in usable.items() if kind in _SCALARS]
    vectors = [name for name, kind in usable.items() if kind is Kind.VECTOR]
    if "features" in vectors:  # This is Spark ML's name for the assembled features.
        return ["features"], True
    return (vectors, True) if len(vectors) == 1 and not scalars else (scalars, False)


def _flatten(value: Any) -> list[str | int]:
    """Return the names and indices in a list, a list of lists, or a dict by feature."""
    if isinstance(value, list | dict):
        return [feature for item in value for feature in _flatten(item)]
    return [value]


def _may_be_id(values: pd.Series, kind: Kind, has_id_name: bool, total: int) -> bool:
    """Judge a column by its `values` in a sample from `total` rows."""
    if values.empty or values.nunique() < _UNIQUE_IN_SAMPLE * len(values):
        return False
    if kind is not Kind.NUMBER:
        return kind is Kind.TEXT
    could_count = values.max() - values.min() < _MAX_COUNTER_STEP * total
    return bool((values % 1 == 0).all() and (could_count or has_id_name))


def _is_id(
    rows: DataFrame, name: str, has_id_name: bool, compared: list[str], options: TrainOptions
) -> bool:
    """Judge a column by all rows. Duplicates in `compared` count once, since they share an id."""
    value, is_text = column(name), kinds_of(rows)[name] is Kind.TEXT
    present = rows.where(value.isNotNull() if is_text else value.isNotNull() & ~F.isnan(value))
    number = F.lit(0.0) if is_text else value.cast("double")
    count, distinct, distinct_rows, span = present.agg(
        F.count("*"),
        F.count_distinct(value),
        F.count_distinct(F.xxhash64(*map(column, compared))),
        F.max(number) - F.min(number),
    ).collect()[0]
    is_unique = distinct >= _UNIQUE * count
    fewest = _MIN_IDS_NAMED if has_id_name else _MIN_IDS
    if not is_unique:
        fewest = _MIN_IDS if has_id_name else _MIN_IDS_REPEATED
    if distinct < max(fewest, _UNIQUE * distinct_rows):
        return False
    if is_text:
        return is_unique or has_id_name
    is_time = TIME_NAME.search(name) or name in options.time_flags.values()
    max_step = min(max(distinct / _MIN_IDS, 2), _MAX_COUNTER_STEP)
    return has_id_name or (span < max_step * distinct and not is_time)

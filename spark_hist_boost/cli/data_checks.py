"""Checks of the data, which stop a run or warn before anything is trained.

They come in three groups, in the order in which `preparing.py` calls them:

1. Types. What the cells leave open depends on a column's role: numbers may be codes, a stray cell
   matters only in a column that is used, and NA may be a class.
2. Splits. The rows and labels of each split are counted and printed, and none may be empty.
3. Warnings of columns that would make a model look better than it is, such as leaks of the label.
"""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.columns import Kind, column, columns_read, kinds_of, listing
from spark_hist_boost.cli.features import Features
from spark_hist_boost.cli.holdout import sample_rows
from spark_hist_boost.cli.io.cell_types import NA_AS_MISSING
from spark_hist_boost.cli.io.table import Conversion, Table
from spark_hist_boost.cli.job import say, warn
from spark_hist_boost.cli.labels import Label, Task
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.compat import to_arrow

_ROLES = {
    "train": "to train on",
    "validation": "to validate on",
    "test": "to test on",
    "overlapping": "set aside as later rows of an earlier query or duplicates of an earlier row",
    "skipped": "skipped for lack of a label",
}
_MAX_RATES_SHOWN = 5
_SAMPLE_ROWS, _SAMPLE_CELLS, _MIN_ROWS = 10_000, 2_000_000, 50
_LEAK_R2, _LEAK_BINS, _MAX_LEAK_TARGETS = 0.9, 64, 10
_NOTABLE_SHARE = 0.01  # A smaller share of times outside the training range gets no warning.


def check_types(table: Table, label: Label, features: Features, options: TrainOptions) -> None:
    """Refuse type problems in used columns. Read as text, they would train but predict badly."""
    categorical = _categorical(features, options)
    remedies = {
        name: f". If these are categories, pass --set 'categoricalFeatures={name}'"
        for name in features.columns
        if name not in categorical
    }
    if label.name in label.sources and options.task != "classification":
        remedies[label.name] = ". If these are classes, pass --task classification"
    compared = [*label.sources, *options.time_flags.values()]
    for text in filter(None, [options.where, options.validation_condition]):
        compared += columns_read(table.rows.sparkSession, text, table.rows.columns, "a condition")
    for name, problem in table.type_problems.items():
        # SQL refuses a stray cell beside a number, but compares dates as text.
        if name in remedies or (name in compared and table.has_unread_dates(name)):
            raise InputError(f"column {name!r} {problem}{remedies.get(name, '')}")
    for name in label.sources:
        if table.readings.get(name) == NA_AS_MISSING:
            _refuse_na_among_classes(table, name)


def keep_codes(table: Table, label: Label, features: Features, options: TrainOptions) -> Table:
    """Keep categories, queries and classes as text where numbers would merge them, as 007 and 7.

    A leading zero is enough in a feature, since the other spelling may come with the rows to score.
    """
    categorical, typed = _categorical(features, options), table.conversions
    classes = [label.name] if options.task == "classification" else []
    coded = [*categorical, options.side_columns.get("group"), *classes]
    names = [name for name in typed if name in coded and table.kinds[name] is Kind.NUMBER]
    if not names:
        return table
    texts = {n: F.when(typed[n].value.isNotNull(), F.trim(column(n))) for n in names}
    structs = (F.struct(F.lit(n), typed[n].value.cast("double"), texts[n]) for n in names)
    cells = table.cells.select(F.inline(F.array(*structs))).toDF("name", "number", "cell")
    spelt = F.hash(F.regexp_replace("cell", r"^\+|[.,]0*$", ""))  # +1 and 1.0 count as 1.
    is_padded = F.col("name").isin(categorical) & F.col("cell").rlike(r"^0\d")
    is_code = (F.min(spelt) < F.max(spelt)) | F.some(is_padded)
    found = cells.groupBy("name", "number").agg(is_code.alias("is_code")).where("is_code")
    codes = sorted(row.name for row in found.select("name").distinct().collect())
    if codes:
        say(f"Codes, read as text: {listing(codes)}")
    return replace(table, conversions=typed | {name: Conversion(texts[name]) for name in codes})


def count_rows(rows: DataFrame, label: Label, role: Column, options: TrainOptions) -> dict:
    """Count and print the rows of each role. Refuse infinite labels and empty splits."""
    if label.kind in (Kind.NUMBER, Kind.VECTOR):
        numbers = column(label.name) if label.kind is Kind.VECTOR else F.array(column(label.name))
        is_infinite = F.exists(numbers, lambda number: F.abs(number) == float("inf"))
        role = F.when(is_infinite, "infinite").otherwise(role)
    role = F.when(column(label.name).isNull(), "skipped").otherwise(role)
    found = {row[0]: row[1] for row in rows.groupBy(role).count().collect()}
    counts = {name: found.get(name, 0) for name in _ROLES}
    if not options.has_validation:
        del counts["validation"]
    if not counts["overlapping"]:
        del counts["overlapping"]
    say("Rows: " + ", ".join(f"{count:,} {_ROLES[name]}" for name, count in counts.items()))
    if "infinite" in found:
        raise InputError(f"the label is infinite in {found['infinite']:,} rows")
    to_fit = counts["train"] + counts.get("validation", 0)
    if not options.test and bool(to_fit) != bool(counts["test"]):
        raise InputError(f"{options.data} has too few rows to hold a fifth out: pass --test")
    if not counts["test"]:
        raise no_rows_error(options.test, options)
    for name in ("train", "validation"):
        if counts.get(name) == 0:
            raise InputError(f"the validation split leaves no row {_ROLES[name]}")
    return counts


def no_rows_error(path: str | None, options: TrainOptions) -> InputError:
    condition = " and meets --where" if options.where else ""
    return InputError(f"{path} has no row that has a label{condition}")


def print_label_rates(rows: DataFrame, label: Label, role: Column, task: Task) -> None:
    """Print each split's mean label and share of events, or the first few classes or targets."""
    value = column(label.name)
    rates = {"Mean label": F.avg(value)}
    if task.is_classification:
        shown = task.first_labels[1:] if task.is_binary else task.first_labels[:_MAX_RATES_SHOWN]
        rates = {f"Share of the label {c}": F.avg((value == c).cast("int")) for c in shown}
    elif task.targets:
        shown = task.targets[:_MAX_RATES_SHOWN]
        rates = {f"Mean of {name}": F.avg(value[index]) for index, name in enumerate(shown)}
    elif label.event:
        rates["Share with an event"] = F.avg(column(label.event.name))
    by_role = {name: values for name, *values in rows.groupBy(role).agg(*rates.values()).collect()}
    for index, title in enumerate(rates):
        figures = (f"{name} {by_role[name][index]:.6g}" for name in _ROLES if name in by_role)
        say(f"{title}: {', '.join(figures)}")


def check_test_classes(
    train: DataFrame, test: DataFrame, label: Label, total: int, by_time: bool
) -> list[str]:
    """Warn of test rows whose class is not in training, and refuse if most of the `total` are."""
    value = column(label.name).alias("value")
    unseen = test.select(value).join(train.select(value).distinct(), "value", "anti")
    count, example = unseen.agg(F.count("*"), F.min("value")).collect()[0]
    problem = f"{count:,} of {total:,} test rows have a label that no training row has"
    problem += f", such as {example!r}"
    if count <= total / 2:
        return [warn(problem)] if count else []
    if by_time:
        raise InputError(
            f"{problem}. They are the latest rows: --test-time none draws them instead"
        )
    raise InputError(
        f"{problem}: the label must name classes, the same in both. An expression can even "
        f"them out, such as --label \"lower(rtrim('.', {label.sources[0]}))\""
    )


def warn_of_features(
    rows: DataFrame, features: list[str], label: str, task: Task, total: int
) -> list[str]:
    """Warn of likely leaks, and of categories that differ only in case, in a sample of the rows."""
    kinds, comparable = kinds_of(rows), (Kind.NUMBER, Kind.BOOLEAN, Kind.TEXT)
    names = [name for name in features if kinds[name] in comparable]
    if not names or total < _MIN_ROWS:
        return []
    slots = [column(label)[index] for index in range(min(len(task.targets), _MAX_LEAK_TARGETS))]
    size = min(_SAMPLE_ROWS, _SAMPLE_CELLS // (len(names) + 1) + _MIN_ROWS)
    values = [column(n).cast("string" if kinds[n] is Kind.TEXT else "double") for n in names]
    values += slots or [column(label).cast("string" if kinds[label] is Kind.TEXT else "double")]
    numbered = rows.select(*values).toDF(*map(str, range(len(values))))
    sample = [cells for _, cells in to_arrow(sample_rows(numbered, size)).to_pandas().items()]
    as_target = partial(pd.get_dummies, dtype=float) if task.is_classification else pd.DataFrame
    subjects = [repr(name) for name in task.targets] or ["the label"]
    targets = dict(zip(subjects, map(as_target, sample[len(names) :]), strict=False))
    problems = zip(names, (_feature_problem(cells, targets) for cells in sample), strict=False)
    return [warn(f"{name!r} {problem}") for name, problem in problems if problem]


def time_ranges(rows: DataFrame, features: list[str]) -> dict[str, list[float]]:
    """Return the first and the last time of each time feature, in seconds since 1970."""
    kinds = kinds_of(rows)
    names = [name for name in features if kinds[name] is Kind.TIME]
    ends = [F.array(F.min(_seconds(name)), F.max(_seconds(name))) for name in names]
    found = rows.agg(*ends).collect()[0] if names else []
    return {name: span for name, span in zip(names, found, strict=True) if None not in span}


def warn_of_times(rows: DataFrame, ranges: dict[str, list[float]], subject: str) -> list[str]:
    """Warn of times outside training's `ranges`, since trees do not extrapolate."""
    outside = [F.avg((~_seconds(name).between(*ranges[name])).cast("int")) for name in ranges]
    shares = rows.agg(*outside).collect()[0] if ranges else []
    return [
        warning
        for (name, (first, last)), share in zip(ranges.items(), shares, strict=True)
        if (warning := warn_of_time(name, first, last, share or 0.0, subject))
    ]


def warn_of_time(name: str, first: float, last: float, share: float, subject: str) -> str | None:
    """Warn if a notable `share` of a feature's times lie outside those of training."""
    if share <= _NOTABLE_SHARE:
        return None
    return warn(
        f"{name!r} lies outside the training range ({_day(first)} to {_day(last)}) in "
        f"{share:.0%} of the {subject}. A model can only guess at times that it never saw, so "
        "one trained with --drop for it may do better"
    )


def _categorical(features: Features, options: TrainOptions) -> list[str]:
    named = options.set.get("categoricalFeatures", [])
    return [name for slot, name in enumerate(features.columns) if name in named or slot in named]


def _refuse_na_among_classes(table: Table, name: str) -> None:
    """Refuse NA in a text label, since only beside yes and no is it plainly not a class."""
    cell = F.upper(F.trim(column(name)))
    is_class = ~F.upper(table.conversions[name].value).isin("YES", "NO", "Y", "N", "T", "F")
    count, classes = table.cells.agg(F.count_if(cell == "NA"), F.count_if(is_class)).collect()[0]
    if classes:
        raise InputError(
            f"the label's column {name!r} has the cell 'NA' in {count:,} rows. To skip them, pass "
            "--missing NA; if NA is a class, pass --missing with the other markers, or with ''"
        )


def _feature_problem(values: pd.Series, targets: dict[str, pd.DataFrame]) -> str | None:
    for subject, target in targets.items():
        if (explained := _held_out_r2(values, target)) > _LEAK_R2:
            return (
                f"alone explains {explained:.0%} of {subject}, and may be a leak. "
                "If it is not known when you predict, --drop it"
            )
    if values.dtype == object:
        for one, other in pairwise(sorted(values.dropna().unique(), key=str.lower)):
            if one.lower() == other.lower():
                return f"has {one!r} and {other!r}, which count as two categories"
    return None


def _held_out_r2(values: pd.Series, target: pd.DataFrame) -> float:
    """Learn the mean target of each bin on the even rows, and return its R² on the odd rows."""
    if values.dtype != object and values.nunique() > _LEAK_BINS:
        values = values.rank(pct=True) * min(_LEAK_BINS, len(values) // 10) // 1
    bins = pd.factorize(values, use_na_sentinel=False)[0]
    means = target[::2].groupby(bins[::2]).mean().reindex(bins[1::2]).fillna(target.mean())
    held = target[1::2].to_numpy()
    spread = np.square(held - held.mean(axis=0)).sum()
    return 1 - np.square(held - means.to_numpy()).sum() / spread if spread else 0.0


def _seconds(name: str) -> Column:
    return column(name).cast("timestamp").cast("double")


def _day(seconds: float) -> str:
    return str(np.datetime64(int(seconds // 86400), "D"))

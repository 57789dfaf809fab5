"""Drawing rows by their content alone, whatever their order, partitioning or columns' names.

Each row gets a draw: a random number, which rows that must stay on one side of a split share.
Those are the rows of a query, and the copies of a row, since a model can learn a row by heart.

Equal rows need not be copies, though. Where a table has few possible rows, such as those of one
feature with three values, they are separate observations that coincide. These take turns, or the
test set would lack some values and the training set others. Equal rows count as copies where chance
cannot explain them:

- the features could make many more rows than the table has, and equal features either nearly always
  come with equal labels, or come only a few times each; or
- the features and a label with many values could do so together, and their label is a rare one.

Copies may also differ in their times, as where a table was loaded again and stamped anew.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from pyspark.ml.linalg import SparseVector, Vector
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import StructField

from spark_hist_boost.cli.io.table import Kind, kind_of
from spark_hist_boost.cli.names import TIME_NAME, column, unused_name

_FIFTHS = 5
LOTS = 1 << 30

_MANY_VALUES = 100  # numbers with more are measurements, not a list to choose from
_FEW_ROWS = 30  # a table with no more distinct rows is such a list, however many its columns
_BY_CHANCE = 0.25  # the most twins that chance may give a row, for equal rows to be copies
_COMMON_ROW, _COMMON_LABEL = 0.1, 0.01  # shares of the table that no copying explains
_FEW_REPEATS = 10  # with more, and labels that differ, the features describe a shop or a city
_ROWS_TO_JUDGE_CHANCE = 500


class Draw(NamedTuple):
    rows: DataFrame  # with the column `name`
    name: str
    binds_times: bool  # whether rows with the same draw must also share a side of a cut in time

    @property
    def is_held_out(self) -> Column:
        """True in a fifth of the rows."""
        return column(self.name) % _FIFTHS == 0

    @property
    def lot(self) -> Column:
        """Uniform below LOTS, and unrelated to `is_held_out`."""
        return F.shiftright(column(self.name), 8) % LOTS


def draw_rows(
    rows: DataFrame,
    features: list[str],
    label: str,
    query: str | None,
    name: str,
    times: Sequence[str] = (),
) -> Draw:
    """`rows` all have a label. Only the features and the label tell whether rows are equal."""
    features = _without_stamps(rows, features, label, times)
    inputs = _row_hash(rows.select(*map(column, features)))
    whole = _with_label(inputs, rows.schema[label])
    repeats = _find_repeats(rows, features, rows.schema[label], inputs)
    if query:
        content = F.xxhash64(column(query).cast("string"))
        if repeats and repeats.are_copies:  # then a query may be another's copy
            of_query = F.sum(F.shiftright(whole, 24)).over(Window.partitionBy(column(query)))
            rows = rows.withColumn(name, of_query)
            is_rare = F.count("*").over(Window.partitionBy(name)) <= _COMMON_ROW * repeats.total
            rows = rows.withColumn(name, F.when(is_rare, column(name)).otherwise(content))
            content = F.xxhash64(column(name))
        return Draw(rows.withColumn(name, _draw(content, F.lit(0))), name, binds_times=True)
    if not repeats:
        return Draw(rows.withColumn(name, _draw(inputs, F.lit(0))), name, binds_times=False)
    has_copies = F.lit(repeats.are_copies) & ~inputs.isin(repeats.common_rows)
    turns = F.row_number().over(Window.partitionBy(whole).orderBy(F.xxhash64(_cell_hashes(rows))))
    rows = rows.withColumn(name, F.when(has_copies | repeats.has_rare_label, 0).otherwise(turns))
    draw = _draw(F.when(has_copies, inputs).otherwise(whole), column(name))
    # Equal features with other labels at other times are a series, whose future is worth testing.
    return Draw(rows.withColumn(name, draw), name, repeats.agree or not repeats.are_copies)


def _without_stamps(
    rows: DataFrame, features: list[str], label: str, times: Sequence[str]
) -> list[str]:
    """The times are left out of the features if rows that differ in nothing else are copies."""
    timeless = [name for name in features if not _is_time(rows.schema[name], times)]
    if not timeless or timeless == features:
        return features
    inputs = F.xxhash64(_cell_hashes(rows.select(*map(column, timeless))))
    repeats = _find_repeats(rows, timeless, rows.schema[label], inputs)
    return timeless if repeats and repeats.are_copies and repeats.agree else features


def _is_time(field: StructField, named: Sequence[str]) -> bool:
    is_named = field.name.lower() in map(str.lower, named) or TIME_NAME.search(field.name)
    return bool(is_named) or kind_of(field.dataType) is Kind.TIME


def sampled(rows: DataFrame, most: int) -> DataFrame:
    key = unused_name("key", rows.columns)  # or Spark would hash the rows anew in each comparison
    return rows.withColumn(key, F.xxhash64(_cell_hashes(rows))).orderBy(key).limit(most).drop(key)


def _draw(content: Column, turn: Column) -> Column:
    """Its remainder by five goes round with the turns, and the rest is random."""
    fifth = (F.pmod(content, F.lit(_FIFTHS)) + turn) % _FIFTHS
    return F.pmod(F.xxhash64(content, turn), F.lit(LOTS * LOTS)) * _FIFTHS + fifth


class _Repeats(NamedTuple):
    total: int  # of all rows
    are_copies: bool  # whether rows with equal features are
    agree: bool  # whether their labels nearly always do
    common_rows: list[int]  # the hashes of features that are too frequent for that
    has_rare_label: Column  # true where equal rows are copies in any case


def _find_repeats(
    rows: DataFrame, features: list[str], label: StructField, inputs: Column
) -> _Repeats | None:
    """None if no two rows have equal features. `inputs` hashes those."""
    value, size, total = _hashable(label), F.col("size"), rows.count()
    groups = rows.groupBy(inputs.alias("inputs")).agg(
        F.count("*").alias("size"), (F.min(value) != F.max(value)).alias("is_mixed")
    )
    repeated, seldom, mixed, common = groups.agg(
        F.count_if(size > 1),
        F.count_if(size.between(2, _FEW_REPEATS)),
        F.count_if("is_mixed"),
        F.collect_list(F.when(size > _COMMON_ROW * total, F.col("inputs"))),
    ).collect()[0]
    if not repeated:
        return None
    by_label = rows.groupBy(value.alias("label")).count().orderBy(F.desc("count"), "label")
    shares = {own: count / total for own, count in by_label.head(_MANY_VALUES + 1)}
    disagreement = 1 - sum(share**2 for share in shares.values())  # of two rows taken at random
    agree = mixed <= _BY_CHANCE * disagreement * repeated
    are_copies = (agree or seldom > repeated / 2) and _beyond_chance(rows, features, inputs)
    has_rare_label, whole = F.lit(False), _with_label(inputs, label)
    has_many_labels = kind_of(label.dataType) is Kind.NUMBER and len(shares) > _MANY_VALUES
    if has_many_labels and not are_copies and _beyond_chance(rows, [*features, label.name], whole):
        has_rare_label = ~value.isin([own for own in shares if shares[own] > _COMMON_LABEL])
    return _Repeats(total, are_copies, agree, common, has_rare_label)


def _beyond_chance(rows: DataFrame, names: list[str], hashed: Column) -> bool:
    """Whether rows would seldom be equal in these columns, whose hash is given, by chance."""
    hashes = rows.select(hashed.alias("hash")).distinct()
    if (distinct := hashes.count()) <= _FEW_ROWS:
        return False
    chosen = [own[0] for own in hashes.orderBy("hash").head(_ROWS_TO_JUDGE_CHANCE)]
    values = F.struct(*(_hashable(rows.schema[name]) for name in names))
    sample = rows.where(hashed.isin(chosen)).groupBy(hashed).agg(F.first(values)).collect()
    return twins_by_chance([own[1] for own in sample], distinct) < _BY_CHANCE


def twins_by_chance(sample: list[tuple], distinct: int) -> float:
    """How many of `distinct` rows would equal a given one, were each feature drawn on its own.

    `sample` has some of the distinct rows.
    """
    by_slot: dict[tuple[int, int], Counter] = defaultdict(Counter)
    for row in sample:
        for slot, value in _cells(row):
            by_slot[slot][value] += 1
    twins, size = float(distinct), len(sample)
    for values in by_slot.values():
        counts = np.array([*values.values(), size - values.total()])  # the last is of zeros
        agreement = (counts * (counts - 1)).sum() / (size * (size - 1))
        twins *= max(agreement, 1 / _possible_values(list(values), distinct))
    return twins


def _possible_values(seen: list[Any], distinct: int) -> float:
    """The most values that a feature can have. Categories are those in the table."""
    present = [value for value in seen if value is not None]
    if len(present) <= _MANY_VALUES or isinstance(present[0], str):
        return distinct
    numbers = np.array(present, float)
    return np.ptp(numbers) + 1 if (numbers == np.floor(numbers)).all() else np.inf


def _cells(row: tuple) -> Iterator[tuple[tuple[int, int], Any]]:
    """The values that are not zero, each with its column and its place in a vector."""
    for place, cell in enumerate(row):
        if isinstance(cell, SparseVector):
            entries: Any = zip(cell.indices, cell.values, strict=True)
        else:
            values: Any = cell if isinstance(cell, Vector | list) else [cell]
            entries = enumerate(values)
        yield from (((place, i), own if own == own else None) for i, own in entries if own != 0)


def _row_hash(rows: DataFrame) -> Column:
    """The columns are ordered by their content, since formats differ in their order and names."""
    cells = rows.select(F.posexplode(_cell_hashes(rows)).alias("place", "cell"))
    marks = cells.groupBy("place").agg(F.min("cell"), F.sum(F.shiftright("cell", 40))).collect()
    places = [own[0] for own in sorted(marks, key=lambda own: (own[1], own[2], own[0]))]
    fields = _filled_fields(rows)
    return F.xxhash64(F.array(*(F.xxhash64(_hashable(fields[place])) for place in places)))


def _with_label(inputs: Column, label: StructField) -> Column:
    return F.xxhash64(inputs, F.xxhash64(_hashable(label)))


def _filled_fields(rows: DataFrame) -> list[StructField]:
    return [field for field in rows.schema if kind_of(field.dataType) is not Kind.EMPTY]


def _cell_hashes(rows: DataFrame) -> Column:
    # Each cell is hashed alone, since a hash of several values skips the nulls among them.
    return F.array(*(F.xxhash64(_hashable(field)) for field in _filled_fields(rows)))


def _hashable(field: StructField) -> Column:
    """So that a value hashes alike in every format."""
    value = column(field.name)
    match kind_of(field.dataType):
        case Kind.NUMBER:
            return F.nanvl(value.cast("double"), F.lit(None).cast("double"))
        case Kind.TIME:
            return value.cast("timestamp").cast("double")
        case Kind.OTHER:
            return value.cast("string")  # Spark hashes no maps
    return value

"""Holding rows out by their content alone, whatever their order, partitioning or column names.

Each row gets a split key: a hash that is shared by rows which must stay on one side of a split.
Those are the rows of a query, and the duplicates of a row, since a model can learn a row by heart.

Equal rows need not be duplicates, though. Where a table has few possible rows, such as those of one
feature with three values, they are separate observations that coincide. These go to the fifths in
turn, or the test set would lack some values and the training set others. Equal rows count as
duplicates where chance cannot explain them:

- the features could make many more rows than the table has, and equal features either nearly always
  come with equal labels, or come only a few times each; or
- the features and a label with many values could do so together, and their label is a rare one.

Duplicates may also differ in their times, as where a table was loaded again and stamped anew.

A fit's own folds (`data/folds.py`) go by the same thresholds. They judge from the statistics that a
fit has anyway, where this module has only Spark's SQL on the file's columns.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from pyspark.ml.linalg import SparseVector, Vector
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import StructField

from spark_hist_boost.cli.columns import TIME_NAME, Kind, column, kind_of, unused_name
from spark_hist_boost.data.folds import BY_CHANCE, MANY_VALUES, MOST_COPIES

BUCKETS = 1 << 30
_FIFTHS = 5
_FEW_ROWS = 30  # A table with no more distinct rows is a list to choose from, however wide.
_COMMON_ROW, _COMMON_LABEL = 0.1, 0.01  # No copying explains larger shares of the table.
_SAMPLE_ROWS = 500


class KeyedRows(NamedTuple):
    """Rows with their split keys, in the column `key`."""

    rows: DataFrame
    key: str
    binds_times: bool  # whether rows with one key must also share a side of a cut in time

    @property
    def is_held_out(self) -> Column:
        """A column that is true in a fifth of the rows."""
        return column(self.key) % _FIFTHS == 0

    @property
    def bucket(self) -> Column:
        """A uniform number below BUCKETS, independent of `is_held_out`, for further splits."""
        return F.shiftright(column(self.key), 8) % BUCKETS


def add_split_keys(
    rows: DataFrame, features: list[str], label: str, query: str | None, times: Sequence[str] = ()
) -> KeyedRows:
    """Give labelled rows their split keys. Only the features and the label make rows equal."""
    key = unused_name("split_key", rows.columns)
    features = _without_timestamps(rows, features, label, times)
    inputs = _row_hash(rows.select(*map(column, features)))
    whole = _with_label(inputs, rows.schema[label])
    repeats = _find_repeats(rows, features, rows.schema[label], inputs)
    if query:
        content = F.xxhash64(column(query).cast("string"))
        if repeats and repeats.are_duplicates:  # Then a whole query may duplicate another.
            of_query = F.sum(F.shiftright(whole, 24)).over(Window.partitionBy(column(query)))
            rows = rows.withColumn(key, of_query)
            is_rare = F.count("*").over(Window.partitionBy(key)) <= _COMMON_ROW * repeats.total
            rows = rows.withColumn(key, F.when(is_rare, column(key)).otherwise(content))
            content = F.xxhash64(column(key))
        return KeyedRows(rows.withColumn(key, _key(content, F.lit(0))), key, binds_times=True)
    if not repeats:
        return KeyedRows(rows.withColumn(key, _key(inputs, F.lit(0))), key, binds_times=False)
    is_duplicate = F.lit(repeats.are_duplicates) & ~inputs.isin(repeats.common_rows)
    turns = F.row_number().over(Window.partitionBy(whole).orderBy(F.xxhash64(_cell_hashes(rows))))
    rows = rows.withColumn(key, F.when(is_duplicate | repeats.has_rare_label, 0).otherwise(turns))
    rows = rows.withColumn(key, _key(F.when(is_duplicate, inputs).otherwise(whole), column(key)))
    # Equal features with other labels at other times are a series, whose future is worth testing.
    return KeyedRows(rows, key, binds_times=repeats.labels_agree or not repeats.are_duplicates)


def sample_rows(rows: DataFrame, size: int) -> DataFrame:
    """Return up to `size` rows, which do not depend on the rows' order or partitioning."""
    key = unused_name("key", rows.columns)  # Else the sort would hash in each comparison.
    return rows.withColumn(key, F.xxhash64(_cell_hashes(rows))).orderBy(key).limit(size).drop(key)


def _key(content: Column, turn: Column) -> Column:
    """Return a hash whose remainder by five cycles with `turn`."""
    fifth = (F.pmod(content, F.lit(_FIFTHS)) + turn) % _FIFTHS
    return F.pmod(F.xxhash64(content, turn), F.lit(BUCKETS * BUCKETS)) * _FIFTHS + fifth


def _without_timestamps(
    rows: DataFrame, features: list[str], label: str, times: Sequence[str]
) -> list[str]:
    """Leave the times out of the features, if rows that differ in nothing else are duplicates."""
    timeless = [name for name in features if not _is_time(rows.schema[name], times)]
    if not timeless or timeless == features:
        return features
    inputs = F.xxhash64(_cell_hashes(rows.select(*map(column, timeless))))
    repeats = _find_repeats(rows, timeless, rows.schema[label], inputs)
    return timeless if repeats and repeats.are_duplicates and repeats.labels_agree else features


def _is_time(field: StructField, named: Sequence[str]) -> bool:
    is_named = field.name.lower() in map(str.lower, named) or TIME_NAME.search(field.name)
    return bool(is_named) or kind_of(field.dataType) is Kind.TIME


class _Repeats(NamedTuple):
    """What is known of the rows that have equal features."""

    total: int  # the number of all rows
    are_duplicates: bool
    labels_agree: bool  # whether they nearly always have equal labels too
    common_rows: list[int]  # the hashes of features that are too frequent for duplicates
    has_rare_label: Column  # Where this is true, equal rows are duplicates in any case.


def _find_repeats(
    rows: DataFrame, features: list[str], label: StructField, inputs: Column
) -> _Repeats | None:
    """Describe the rows with equal features, if there are any. `inputs` hashes the features."""
    kind, size, total = kind_of(label.dataType), F.col("size"), rows.count()
    value = F.xxhash64(_hashable(label)) if kind is Kind.VECTOR else _hashable(label)
    groups = rows.groupBy(inputs.alias("inputs")).agg(
        F.count("*").alias("size"), (F.min(value) != F.max(value)).alias("is_mixed")
    )
    repeated, seldom, mixed, common = groups.agg(
        F.count_if(size > 1),
        F.count_if(size.between(2, MOST_COPIES)),
        F.count_if("is_mixed"),
        F.collect_list(F.when(size > _COMMON_ROW * total, F.col("inputs"))),
    ).collect()[0]
    if not repeated:
        return None
    by_label = rows.groupBy(value.alias("label")).count().orderBy(F.desc("count"), "label")
    shares = {y: count / total for y, count in by_label.head(MANY_VALUES + 1)}
    disagreement = 1 - sum(share**2 for share in shares.values())  # between two random rows
    agree = mixed <= BY_CHANCE * disagreement * repeated
    duplicates = (agree or seldom > repeated / 2) and _beyond_chance(rows, features, inputs)
    has_rare_label, whole = F.lit(False), _with_label(inputs, label)
    has_many_labels = kind in (Kind.NUMBER, Kind.VECTOR) and len(shares) > MANY_VALUES
    if has_many_labels and not duplicates and _beyond_chance(rows, [*features, label.name], whole):
        has_rare_label = ~value.isin([y for y in shares if shares[y] > _COMMON_LABEL])
    return _Repeats(total, duplicates, agree, common, has_rare_label)


def _beyond_chance(rows: DataFrame, names: list[str], hashed: Column) -> bool:
    """Return whether chance would seldom make rows equal in these columns, whose hash is given."""
    hashes = rows.select(hashed.alias("hash")).distinct()
    if (distinct := hashes.count()) <= _FEW_ROWS:
        return False
    chosen = [row[0] for row in hashes.orderBy("hash").head(_SAMPLE_ROWS)]
    values = F.struct(*(_hashable(rows.schema[name]) for name in names))
    sample = rows.where(hashed.isin(chosen)).groupBy(hashed).agg(F.first(values)).collect()
    return _expected_collisions([row[1] for row in sample], distinct) < BY_CHANCE


def _expected_collisions(sample: list[tuple], distinct: int) -> float:
    """Estimate how many of `distinct` rows would equal a given one, were the features independent.

    `sample` has some of the distinct rows.
    """
    by_slot: dict[tuple[int, int], Counter] = defaultdict(Counter)
    for row in sample:
        for slot, value in _nonzero_cells(row):
            by_slot[slot][value] += 1
    collisions, size = float(distinct), len(sample)
    for values in by_slot.values():
        counts = np.array([*values.values(), size - values.total()])  # The last counts the zeros.
        agreement = (counts * (counts - 1)).sum() / (size * (size - 1))
        collisions *= max(agreement, 1 / _possible_values(list(values), distinct))
    return collisions


def _possible_values(seen: list[Any], distinct: int) -> float:
    """Bound the number of a feature's values. It has no more categories than there are rows."""
    present = [value for value in seen if value is not None]
    if len(present) <= MANY_VALUES or isinstance(present[0], str):
        return distinct
    numbers = np.array(present, float)
    return np.ptp(numbers) + 1 if (numbers == np.floor(numbers)).all() else np.inf


def _nonzero_cells(row: tuple) -> Iterator[tuple[tuple[int, int], Any]]:
    """Yield ((column, index in its vector), value), with None in place of NaN."""
    for index, cell in enumerate(row):
        if isinstance(cell, SparseVector):
            entries: Any = zip(cell.indices, cell.values, strict=True)
        else:
            values: Any = cell if isinstance(cell, Vector | list) else [cell]
            entries = enumerate(values)
        yield from (((index, slot), x if x == x else None) for slot, x in entries if x != 0)


def _row_hash(rows: DataFrame) -> Column:
    """Hash the columns in an order given by their content, since names and order vary by format."""
    cells = rows.select(F.posexplode(_cell_hashes(rows)).alias("index", "cell"))
    digests = cells.groupBy("index").agg(F.min("cell"), F.sum(F.shiftright("cell", 40))).collect()
    order = [row[0] for row in sorted(digests, key=lambda row: (row[1], row[2], row[0]))]
    fields = _filled_fields(rows)
    return F.xxhash64(F.array(*(F.xxhash64(_hashable(fields[index])) for index in order)))


def _with_label(inputs: Column, label: StructField) -> Column:
    return F.xxhash64(inputs, F.xxhash64(_hashable(label)))


def _filled_fields(rows: DataFrame) -> list[StructField]:
    return [field for field in rows.schema if kind_of(field.dataType) is not Kind.EMPTY]


def _cell_hashes(rows: DataFrame) -> Column:
    # Each cell is hashed alone, since a hash of several values skips the nulls among them.
    return F.array(*(F.xxhash64(_hashable(field)) for field in _filled_fields(rows)))


def _hashable(field: StructField) -> Column:
    """Cast a column so that a value has the same hash in every file format."""
    value = column(field.name)
    match kind_of(field.dataType):
        case Kind.NUMBER:
            return F.nanvl(value.cast("double"), F.lit(None).cast("double"))
        case Kind.TIME:
            return value.cast("timestamp").cast("double")
        case Kind.OTHER:
            return value.cast("string")  # Spark cannot hash maps.
    return value

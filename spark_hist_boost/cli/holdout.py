"""Drawing rows by their content alone, whatever their order, partitioning or columns' names."""

from typing import NamedTuple

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import StructField

from spark_hist_boost.cli.files.table import Kind, kind_of
from spark_hist_boost.cli.names import column

_FIFTHS = 5
LOTS = 1 << 30


class Draw(NamedTuple):
    is_held_out: Column  # in a fifth of the rows
    lot: Column  # uniform below LOTS, and unrelated to that


def draw_rows(rows: DataFrame) -> Draw:
    cells = _cell_hashes(rows)
    content = F.xxhash64(F.sort_array(cells))
    # Copies of a row take turns. Were they kept together, data with few distinct rows would
    # lose whole patterns to the test set, or have no test set.
    copy = F.row_number().over(Window.partitionBy(content).orderBy(F.xxhash64(cells)))
    return _draw(content, copy)


def draw_queries(query: Column) -> Draw:
    return _draw(F.xxhash64(query.cast("string")), F.lit(0))


def sampled(rows: DataFrame, most: int) -> DataFrame:
    return rows.orderBy(F.xxhash64(_cell_hashes(rows))).limit(most)


def _draw(content: Column, copy: Column) -> Draw:
    is_held_out = (F.pmod(content, F.lit(_FIFTHS)) + copy) % _FIFTHS == 0
    return Draw(is_held_out, F.pmod(F.xxhash64(content, copy), F.lit(LOTS)))


def _cell_hashes(rows: DataFrame) -> Column:
    # Each cell is hashed alone, since a hash of several values skips the nulls among them.
    fields = (field for field in rows.schema if kind_of(field.dataType) is not Kind.EMPTY)
    return F.array(*(F.xxhash64(_hashable(field)) for field in fields))


def _hashable(field: StructField) -> Column:
    """So that a value hashes alike in every format."""
    value = column(field.name)
    match kind_of(field.dataType):
        case Kind.NUMBER:
            return value.cast("double")
        case Kind.TIME:
            return value.cast("timestamp")
        case Kind.OTHER:
            return value.cast("string")  # Spark hashes no maps
    return value

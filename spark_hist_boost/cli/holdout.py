"""Holding out a fifth of the rows."""

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import StructField

from spark_hist_boost.cli.names import column
from spark_hist_boost.cli.table import Kind, kind_of

_FOLDS = 5


def is_held_out(rows: DataFrame) -> Column:
    """Depends on the rows' content alone, not on their order or partitioning."""
    fields = sorted(rows.schema, key=lambda field: field.name)
    # Each cell is hashed first, since a hash of several values skips the nulls among them.
    content = F.xxhash64(*(F.xxhash64(_hashable(field)) for field in fields))
    # Copies of a row take turns. Were they kept together, data with few distinct rows would
    # lose whole patterns to the test set, or have no test set.
    copy = F.row_number().over(Window.partitionBy(content).orderBy(content))
    return (F.pmod(content, F.lit(_FOLDS)) + copy) % _FOLDS == 0


def _hashable(field: StructField) -> Column:
    value = column(field.name)
    match kind_of(field.dataType):
        case Kind.NUMBER:
            return value.cast("double")  # so that 1 in one format is 1.0 in another
        case Kind.OTHER:
            return value.cast("string")  # Spark hashes no maps
    return value

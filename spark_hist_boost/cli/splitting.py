"""Which rows train, which validate and which test."""

from dataclasses import dataclass
from itertools import pairwise

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.expressions import expression
from spark_hist_boost.cli.files.libsvm_reader import QUERY
from spark_hist_boost.cli.files.table import Kind, Table, kind_of
from spark_hist_boost.cli.holdout import LOTS, Draw, draw_queries, draw_rows, sampled
from spark_hist_boost.cli.names import column
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.errors import InputError

_LATEST_SHARE = 0.2
_ROWS_TO_PLACE_THE_CUT = 100_000


@dataclass(frozen=True)
class Split:
    role: Column  # "train", "validation" or "test"
    fold: Column


def split(table: Table, rows: DataFrame, options: TrainOptions) -> Split:
    """`rows` are those of `table` that meet --where."""
    draw = _draw(table, options)
    is_validation = _is_validation(rows, draw, options)
    is_test = F.lit(False) if options.test else draw.is_held_out
    role = F.when(is_test, "test").when(is_validation, "validation").otherwise("train")
    return Split(role, (draw.lot % options.folds).cast("int") if options.grid else F.lit(0))


def _draw(table: Table, options: TrainOptions) -> Draw:
    if group := options.side_columns.get("group"):
        return draw_queries(column(group))
    return draw_rows(table.rows.drop(QUERY) if table.format == "libsvm" else table.rows)


def _is_validation(rows: DataFrame, draw: Draw, options: TrainOptions) -> Column:
    if text := options.validation_condition:
        condition = expression(text, rows.columns)
        if kind_of(rows.select(condition).schema[0].dataType) not in (Kind.BOOLEAN, Kind.NUMBER):
            raise InputError(
                f"the validation column {text!r} must hold booleans or 0 and 1. A condition "
                f"""will do: --validation-column "{text} = 'valid'" """.strip()
            )
        return condition.cast("boolean")
    if name := options.validation_time:
        return column(name) >= _cut(rows, name, options.validation_fraction or _LATEST_SHARE)
    share = options.validation_fraction
    return draw.lot < share * LOTS if share else F.lit(False)


def _cut(rows: DataFrame, name: str, share: float) -> Column:
    """The earliest time among the latest `share` of the rows. Equal times stay together."""
    kind = rows.schema[name].dataType
    if kind_of(kind) not in (Kind.TIME, Kind.NUMBER):
        raise InputError(
            f"--validation-time needs dates, times or numbers, but {name!r} holds "
            f"{kind_of(kind).value}. Pass --date-format for dates not written as 2024-01-31"
        )
    sample = sampled(rows.where(column(name).isNotNull()), _ROWS_TO_PLACE_THE_CUT)
    times = [
        row[0] for row in sample.orderBy(column(name)).select(column(name).cast("string")).collect()
    ]
    changes = [place for place, pair in enumerate(pairwise(times), 1) if len(set(pair)) > 1]
    if not changes:
        raise InputError(f"--validation-time needs several values in {name!r}")
    first = times[min(changes, key=lambda place: abs(place - len(times) * (1 - share)))]
    say(f"Validating on the rows with {name} from {first}")
    return F.lit(first).cast(kind)

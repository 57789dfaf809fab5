"""What the cells of a column leave open, and its role in the run decides.

Numbers may be codes, a stray cell matters only in a column that is used, and NA may be a class.
"""

from dataclasses import replace

from pyspark.sql import functions as F

from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.expressions import columns_read
from spark_hist_boost.cli.features import Features
from spark_hist_boost.cli.io.cell_types import NA_LOST
from spark_hist_boost.cli.io.table import Kind, Table, Typed
from spark_hist_boost.cli.labels import Label
from spark_hist_boost.cli.names import column, listing
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.errors import InputError


def _categorical(features: Features, options: TrainOptions) -> list[str]:
    named = options.set.get("categoricalFeatures", [])
    return [name for slot, name in enumerate(features.columns) if name in named or slot in named]


def with_codes(table: Table, label: Label, features: Features, options: TrainOptions) -> Table:
    """Categories, queries and classes stay text where numbers would merge them, as 007 and 7.

    A leading zero is enough in a feature, since the other spelling may come with the rows to score.
    """
    categorical = _categorical(features, options)
    classes = [label.name] if options.task == "classification" else []
    coded = [*categorical, options.side_columns.get("group"), *classes]
    names = [name for name in table.typed if name in coded and table.kinds[name] is Kind.NUMBER]
    if not names:
        return table
    texts = {n: F.when(table.typed[n].value.isNotNull(), F.trim(column(n))) for n in names}
    own = (F.struct(F.lit(n), table.typed[n].value.cast("double"), texts[n]) for n in names)
    cells = table.cells.select(F.inline(F.array(*own))).toDF("name", "number", "cell")
    spelt = F.hash(F.regexp_replace("cell", r"^\+|[.,]0*$", ""))  # +1 and 1.0 are 1
    is_padded = F.col("name").isin(categorical) & F.col("cell").rlike(r"^0\d")
    is_code = (F.min(spelt) < F.max(spelt)) | F.some(is_padded)
    found = cells.groupBy("name", "number").agg(is_code.alias("is_code")).where("is_code")
    codes = sorted(row.name for row in found.select("name").distinct().collect())
    if codes:
        say(f"Codes, read as text: {listing(codes)}")
    return replace(table, typed=table.typed | {name: Typed(texts[name]) for name in codes})


def looks_like_times(table: Table, name: str) -> bool:
    """Whether a column is text only because some of its dates cannot be read, or read two ways."""
    return "--date-format" in table.doubtful.get(name, "")


def refuse_doubtful(table: Table, label: Label, features: Features, options: TrainOptions) -> None:
    """Numbers or dates taken for text would train without complaint, and predict badly."""
    categorical = _categorical(features, options)
    remedies = {
        name: f". If these are categories, pass --set 'categoricalFeatures={name}'"
        for name in features.columns
        if name not in categorical
    }
    if label.name in label.sources and options.task != "classification":
        remedies[label.name] = ". If these are classes, pass --task classification"
    compared = [*label.sources, *options.named_times.values()]
    for text in filter(None, [options.where, options.validation_condition]):
        compared += columns_read(table.rows.sparkSession, text, table.rows.columns, "a condition")
    for name, doubt in table.doubtful.items():
        # SQL refuses a stray cell beside a number, but compares dates as text.
        if name in remedies or (name in compared and looks_like_times(table, name)):
            raise InputError(f"column {name!r} {doubt}{remedies.get(name, '')}")
    for name in label.sources:
        if name in table.typed and table.typed[name].reading == NA_LOST:
            _refuse_lost_class(table, name)


def _refuse_lost_class(table: Table, name: str) -> None:
    """Only beside yes and no is it plain that NA is no class."""
    cell = F.upper(F.trim(column(name)))
    is_class = ~F.upper(table.typed[name].value).isin("YES", "NO", "Y", "N", "T", "F")
    count, classes = table.cells.agg(F.count_if(cell == "NA"), F.count_if(is_class)).collect()[0]
    if classes:
        raise InputError(
            f"the label's column {name!r} has the cell 'NA' in {count:,} rows. To skip them, pass "
            "--missing NA; if NA is a class, pass --missing with the other markers, or with ''"
        )

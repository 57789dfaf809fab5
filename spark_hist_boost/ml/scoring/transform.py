"""Scoring a DataFrame, by applying a `Scorer` through one UDF.

Only the features and offsets leave the JVM, and the outputs come back as one struct. From PySpark
4.1 the UDF takes Arrow batches. Before that they pass through pandas. A narrow linear model needs
no UDF: `linear_sql.py` scores it in the JVM.
"""

import operator
import uuid
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, NamedTuple, cast

import pandas as pd
import pyarrow as pa
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import DoubleType, StructField, StructType

from spark_hist_boost.data.features import DENSE_VECTOR, PLAIN, VECTOR_FIELDS, Features
from spark_hist_boost.data.packs import Packs, unpacked
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import FeatureColumns, find_column, require_spark
from spark_hist_boost.ml.params import ColumnParams
from spark_hist_boost.ml.scoring.linear_sql import LinearQuery
from spark_hist_boost.serving.classes import Classes, Labels
from spark_hist_boost.serving.conversion import Conversion
from spark_hist_boost.serving.linear_model import LinearModel
from spark_hist_boost.serving.models import Model
from spark_hist_boost.serving.scorer import Scorer
from spark_hist_boost.spark.batches import longest_batched_row
from spark_hist_boost.spark.compat import VERSION
from spark_hist_boost.spark.tasks import Task, guarded

Watch = Callable[[Features], None]  # It is shown each batch, on the executors.


class _Scored(NamedTuple):
    """The outputs by name, as columns of a frame that has `added` columns to the user's."""

    frame: DataFrame
    added: list[str]
    outputs: dict[str, Column]


def transform(
    dataset: DataFrame, params: ColumnParams, model: Model, scorer: Scorer, watch: Watch | None
) -> DataFrame:
    """Append the outputs that the model's params give a column name. This starts no job."""
    require_spark(dataset, "transform", ", or use scoreLocal")
    features = FeatureColumns.of(dataset, params, scoring=True)
    conversion, offset = model.reader.conversion(features.inputs), None
    if scorer.offset_column:
        offset = find_column(dataset, params, "offsetCol").plain("Offset column", text=False)
    query = None
    if isinstance(model, LinearModel) and not watch:
        query = LinearQuery(dataset, scorer, model.coefficients, conversion)
    if query and query.can_score(features):
        columns = query.outputs(features, offset)
        scored = _Scored(query.frame, query.added, columns)
    else:
        scored = _score_in_python(scorer, dataset, features, conversion, offset, watch)
    return scored.frame.select("*", *_named(scored.outputs, scorer, dataset)).drop(*scored.added)


def _score_in_python(
    scorer: Scorer,
    dataset: DataFrame,
    features: FeatureColumns,
    conversion: Conversion,
    offset: Column | None,
    watch: Watch | None,
) -> _Scored:
    # A projection goes before the UDF, and the optimiser keeps one whose columns are used twice. It
    # makes the packs, so that the UDF need not carry their columns. And it hands the UDF rows:
    # given a columnar scan, Spark 4.3 fails to carry vector columns past it.
    made = features.packed() or [features.resolved[0].column.isNull().cast("int")]
    added = {f"added_{uuid.uuid4().hex}": column for column in made}
    marked, columns = dataset.withColumns(added), list(map(sql.col, added))
    uses = reduce(operator.add, map(sql.size, columns) if features.packs else columns * 2)
    inputs = [*columns[: len(features.packs)], *features.alone()]
    inputs += [] if offset is None else [offset]

    # A struct needs a field, so the prediction travels even if it has no column.
    names, widths = list(dict.fromkeys(["prediction", *scorer.names])), scorer.link.widths
    fields = [
        StructField(n, DoubleType() if widths.get(n) == PLAIN else VectorUDT()) for n in names
    ]
    task = partial(_score_batches, scorer, conversion, features.packs, names, watch)
    if VERSION >= (4, 1):
        scored = _through_arrow_udf(task, inputs, features.vectors, uses, StructType(fields))
    else:
        struct = sql.struct(*(c.alias(f"f{index}") for index, c in enumerate([*inputs, uses])))
        scored = _through_older_udfs(
            task, marked, struct, StructType(fields), conversion.schema.width
        )
    return _Scored(marked, list(added), {name: scored[name] for name in names})


def _score_batches(
    scorer: Scorer,
    conversion: Conversion,
    packs: Packs,
    names: list[str],
    watch: Watch | None,
    batches: Iterator[list[pa.Array]],
) -> Iterator[pa.Array]:
    for batch in batches:
        columns = unpacked(batch, packs)
        if watch:
            watch(conversion.read(columns))
        outputs = scorer.score_batch(conversion, columns)
        yield pa.StructArray.from_arrays([outputs[name] for name in names], names)


def _named(outputs: dict[str, Column], scorer: Scorer, dataset: DataFrame) -> Iterator[Column]:
    """Yield the outputs whose params give them a name, which must be a new one."""
    taken, metadata = {name.lower() for name in dataset.columns}, scorer.link.metadata
    for output, name in scorer.names.items():
        if name.lower() in taken:
            raise InputError(f"Column '{name}' exists already. Drop it, or change {output}Col.")
        taken.add(name.lower())
        column = outputs[output]
        if output == "predictedLabel":
            column = _labels_of(cast(Classes | Labels, scorer.link), column)
        yield column.alias(name, metadata=metadata.get(output, {}))


def _labels_of(link: Classes | Labels, predicted: Column) -> Column:
    """Do what the link's `labels_of` does, in the JVM, where a label can have any type."""
    labels = sql.lit(link.labels).cast(f"array<{link.label_type}>")
    if isinstance(link, Classes):
        return labels[predicted.cast("int")]
    chosen = sql.zip_with(labels, vector_to_array(predicted), lambda x, on: sql.when(on == 1, x))
    return sql.filter(chosen, lambda label: label.isNotNull())


def _through_arrow_udf(
    task: Task, inputs: list[Column], vectors: list[int], uses: Column, returned: StructType
) -> Column:
    """Apply a task that maps lists of Arrow arrays to batches of type `returned`.

    Spark measures every field of a batch after each row, and a struct costs as much as 20 numbers.
    So the inputs with the indices `vectors` travel as their fields, and `uses` does not travel.
    """
    flat: list[Column] = []
    for index, column in enumerate(inputs):
        flat += [column[name] for name in VECTOR_FIELDS] if index in vectors else [column]
    flat[0] = sql.when(uses >= 0, flat[0])
    given = pa.Array if len(flat) == 1 else tuple[pa.Array, ...]
    run = partial(_through_fields, task, vectors)
    return _udf(sql.arrow_udf, run, given, pa.Array, returned)(*flat)


def _through_fields(task: Task, vectors: list[int], batches: Iterator) -> Iterator[pa.Array]:
    def joined(batch: pa.Array | tuple) -> list[pa.Array]:
        columns = list(batch) if isinstance(batch, tuple) else [batch]
        for index in vectors:
            fields = slice(index, index + len(VECTOR_FIELDS))
            is_null = columns[index].is_null()
            columns[fields] = [
                pa.StructArray.from_arrays(columns[fields], VECTOR_FIELDS, mask=is_null)
            ]
        return columns

    return task(map(joined, batches))


def _through_older_udfs(
    task: Task, frame: DataFrame, struct: Column, returned: StructType, width: int
) -> Column:
    """Apply the task before PySpark 4.1, to all fields of `frame`'s `struct` but the last.

    A row has at most `width` values.
    """
    # These versions cannot return a vector within a struct, so it travels as its plain fields.
    vectors = {field.name for field in returned if isinstance(field.dataType, VectorUDT)}
    plain = StructType(
        [StructField(f.name, VectorUDT.sqlType()) if f.name in vectors else f for f in returned]
    )
    given = to_arrow_type(frame.select(struct).schema[0].dataType)
    run = partial(_through_pandas, task, given)
    by_batch = _udf(sql.pandas_udf, run, pd.DataFrame, pd.DataFrame, plain)
    if width <= (longest := longest_batched_row(frame.sparkSession)):
        scored = by_batch(struct)
    else:  # Spark calls both UDFs for every row, so each gets a null for the other's rows.
        is_long, by_row = _count_values(struct, given) > longest, _row_udf(task, given, plain)
        long, short = by_row(sql.when(is_long, struct)), by_batch(sql.when(~is_long, struct))
        scored = sql.coalesce(long, short)
    fields = ((_vector(scored[n]) if n in vectors else scored[n]).alias(n) for n in returned.names)
    return sql.struct(*fields)


def _udf(declare: Any, task: Task, given: Any, yielded: Any, returned: StructType) -> Any:
    run = guarded(task)
    # Spark tells the kind of UDF from the annotations.
    run.__annotations__ = {"batches": Iterator[given], "return": Iterator[yielded]}
    return declare(run, returned)


def _through_pandas(
    task: Task, given: pa.StructType, tables: Iterator[pd.DataFrame]
) -> Iterator[pd.DataFrame]:
    for table in tables:
        is_row = table.iloc[:, -1].notna().to_numpy()  # The last field is null only in a null row.
        (scored,) = task(iter([_from_pandas(table if is_row.all() else table[is_row], given)]))
        if not is_row.all():
            scored = scored.take(pa.array(is_row.cumsum() - 1, mask=~is_row))
        columns = zip(scored.type.names, scored.flatten(), strict=True)
        yield pd.DataFrame({name: _to_pandas(column) for name, column in columns})


def _row_udf(task: Task, given: pa.StructType, returned: StructType) -> Any:
    """Return a plain UDF, to which Spark sends only 100 rows at a time."""
    run, waiting, streams = guarded(partial(_through_rows, task, given)), list[Any](), list[Any]()

    def score(row: Any) -> Any:
        if row is None:
            return None
        if not streams:  # The task is unpickled once, and then fed one row for each call.
            streams.append(run(iter(waiting.pop, None)))
        waiting.append(row)
        return next(streams[0])

    return sql.udf(score, returned, useArrow=False)


def _through_rows(task: Task, given: pa.StructType, rows: Iterator) -> Iterator[dict]:
    batches = (pa.array([row.asDict(recursive=True)], given).flatten()[:-1] for row in rows)
    return (scored[0].as_py() for scored in task(batches))


def _count_values(struct: Column, given: pa.StructType) -> Column:
    """Count the values in a row's arrays and vectors."""
    arrays = [struct[field.name] for field in given if pa.types.is_list(field.type)]
    arrays += [struct[field.name]["values"] for field in given if pa.types.is_struct(field.type)]
    return sum((sql.greatest(sql.size(array), sql.lit(0)) for array in arrays), sql.lit(0))


def _vector(fields: Column) -> Column:
    """Rebuild a vector. JSON is the JVM's only way to a sparse one, and it keeps every bit."""
    holder = StructType([StructField("vector", VectorUDT())])
    sparse = sql.from_json(sql.to_json(sql.struct(fields.alias("vector"))), holder)["vector"]
    is_dense = fields["type"] == DENSE_VECTOR
    return sql.when(is_dense, array_to_vector(fields["values"])).otherwise(sparse)


def _from_pandas(table: pd.DataFrame, kind: pa.StructType) -> list[pa.Array]:
    return [pa.array(table[field.name], field.type, from_pandas=True) for field in list(kind)[:-1]]


def _to_pandas(column: pa.Array) -> Any:
    is_vector = pa.types.is_struct(column.type)  # Spark takes an inner struct as a dict.
    return (
        pd.Series(column.to_pylist(), dtype=object)
        if is_vector
        else column.to_numpy(zero_copy_only=False)
    )

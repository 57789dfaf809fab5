"""The base classes of all fitted models: their features, their summary, and scoring.

A subclass sets `_scores`, its function from features to raw scores. `_scorer` joins that with the
current params into a `Scorer`, which does the work of `transform`, `scoreLocal` and `predict`.

`transform` applies the scorer through one UDF. Only the features and offsets leave the JVM, as one
struct, and the outputs come back as another. From PySpark 4.1 the UDF takes Arrow batches. Before
that they pass through pandas.
"""

import operator
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import DenseVector, Vector, VectorUDT
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import DoubleType, StructField, StructType

from spark_hist_boost.data.features import DENSE_VECTOR, Features
from spark_hist_boost.data.labels import Label
from spark_hist_boost.data.packs import Packs, unpacked
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import FeatureColumns, find_column, is_distributed, require_spark
from spark_hist_boost.ml.fitting import TrainingSummary
from spark_hist_boost.ml.params import ClassParams, ColumnParams
from spark_hist_boost.ml.persistence import Saveable
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.conversion import Conversion, FeatureReader
from spark_hist_boost.serving.local import LocalReader
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.serving.scorer import Explanations, Scorer
from spark_hist_boost.spark.batches import longest_batched_row
from spark_hist_boost.spark.compat import VERSION
from spark_hist_boost.spark.refusals import session_zone
from spark_hist_boost.spark.tasks import Task, guarded

_CLASS_OUTPUTS = ["rawPrediction", "probability", "prediction", "predictedLabel"]
_DOUBLE_OUTPUTS = {"prediction", "predictedLabel"}  # The other outputs are vectors.


class Fitted(ColumnParams, Saveable):
    """A fitted model, which scores DataFrames and local rows alike."""

    _scores: Callable[[Features], np.ndarray]  # Executors get it, so it must not refer to `self`.

    def __init__(self, schema: InputSchema, summary: TrainingSummary | None) -> None:
        super().__init__()
        self._reader = FeatureReader(schema)
        self._summary = summary

    @property
    def numFeatures(self) -> int:
        """The number of features. Each slot of a vector counts as one."""
        return self._schema.width

    @property
    def featureNames(self) -> list[str]:
        """The features' names, which are `f0`, `f1`, ... if training gave none."""
        return [self._schema.name_of(slot) for slot in range(self.numFeatures)]

    @property
    def textFeatures(self) -> list[str]:
        """The names of the features that were strings in training."""
        return [self._schema.name_of(slot) for slot in self._schema.text_slots]

    @property
    def hasSummary(self) -> bool:
        """Whether `summary` exists. A loaded or imported model has none."""
        return self._summary is not None

    @property
    def summary(self) -> TrainingSummary:
        """The fit's objective history, timings and traffic. It is not saved with the model."""
        if self._summary is None:
            raise RuntimeError("A loaded model has no training summary.")
        return self._summary

    def scoreLocal(self, data: Any) -> dict[str, np.ndarray]:
        """Score rows in this process, without Spark. The results equal those of `transform`.

        Parameters
        ----------
        data : pandas.DataFrame, pyarrow.Table, dict, list, numpy.ndarray or SciPy sparse matrix
            The rows. Columns are found by name where they have names, and otherwise by position.
            A dict is one row, and a list holds rows such as `predict` takes.

        Returns
        -------
        dict of str to numpy.ndarray
            An array for each output column, with an entry for each row.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(100).selectExpr("id as x", "if(id < 50, 0, 10) as label")
        >>> model = HistBoostRegressor(featuresCols=["x"], maxIter=1, stepSize=1).fit(rows)
        >>> model.scoreLocal([{"x": 20}, {"x": 80}])
        {'prediction': array([ 0., 10.])}
        """
        self._check_local(data)
        outputs = self._scorer(explanations=self._explanations()).score_rows(data)
        names = {output: self._value(f"{output}Col") for output in outputs}
        return {name: outputs[output] for output, name in names.items() if name}

    def predict(self, value: Vector | Sequence[Any]) -> float:
        """Predict one row in this process. A model with an `offsetCol` needs `scoreLocal`.

        Parameters
        ----------
        value : Vector, sequence, dict, Row, named tuple or pandas.Series
            The features, in order or by name.

        Returns
        -------
        float
            The value or the label. Where the labels are not numbers, it is the class's index.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostClassifier
        >>> rows = spark.range(100).selectExpr("id as x", "int(id >= 50) as label")
        >>> model = HistBoostClassifier(featuresCols=["x"], maxIter=1).fit(rows)
        >>> model.predict([80]), model.predict({"x": 20})
        (1.0, 0.0)
        >>> model.predictProbability([80]).round(2), model.predictRaw([80]).round(2)
        (array([0.45, 0.55]), array([-0.2,  0.2]))
        """
        return float(self._scorer().score_row(value, "prediction"))

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return transform(self._scorer(explanations=self._explanations()), dataset, self)

    def _scorer(self, **fields: Any) -> Scorer:
        """Return the scorer for the current params. Subclasses add their own `fields` to it."""
        return Scorer(self._local_reader(), self._scores, self._value("offsetCol"), **fields)

    def _explanations(self) -> Explanations:
        """Return the functions for the leaf and contribution outputs. They are slow to build."""
        return {}

    def _local_reader(self) -> LocalReader:
        return LocalReader(self._reader, self._value("featuresCols"), self._value("featuresCol"))

    def _check_local(self, data: Any) -> None:
        """Refuse a Spark DataFrame, and warn of times that the session may have written."""
        if is_distributed(data):
            raise InputError("This takes a pandas DataFrame. For one of Spark's, use transform.")
        if isinstance(data, pd.DataFrame) and self._schema.timestamp_slots:
            spark = SparkSession.getActiveSession()
            if spark:
                self._local_reader().warn_of_session_zone(data, session_zone(spark))

    @property
    def _schema(self) -> InputSchema:
        return self._reader.schema

    def _amend_schema(self, **fields: Any) -> None:
        """Record what only the jobs know of the input, such as how its file was written."""
        self._reader = replace(self._reader, schema=replace(self._schema, **fields))

    def _state(self) -> tuple[dict[str, Any], pa.Table | None]:
        return {"features": self._schema.to_state()}, None


class FittedClassifier(Fitted, ClassParams):
    """A fitted model that chooses among classes. A subclass sets `_classes`."""

    _classes: Classes

    @property
    def classes(self) -> list[Label]:
        """The labels, in the order of the probability vector."""
        return list(self._classes.labels)

    @property
    def trainedClasses(self) -> list[Label]:
        """The labels of the classes that had training rows. The others have probability 0."""
        return [self._classes.labels[index] for index in self._classes.trained]

    @property
    def numClasses(self) -> int:
        """The number of classes, with those that had no training rows."""
        return len(self._classes.labels)

    def predictRaw(self, value: Vector | Sequence[Any]) -> DenseVector:
        """Return the margins of one row, in the order of `classes`.

        Parameters
        ----------
        value : Vector, sequence, dict, Row, named tuple or pandas.Series
            The features, as in `predict`, which has an example.

        Returns
        -------
        DenseVector
            A margin for each class. Two classes have `[-m, m]`, where `m` is the log-odds.
        """
        return DenseVector(self._scorer().score_row(value, "rawPrediction"))

    def predictProbability(self, value: Vector | Sequence[Any]) -> DenseVector:
        """Return the class probabilities of one row.

        Parameters
        ----------
        value : Vector, sequence, dict, Row, named tuple or pandas.Series
            The features, as in `predict`, which has an example.

        Returns
        -------
        DenseVector
            A probability for each of `classes`.
        """
        return DenseVector(self._scorer().score_row(value, "probability"))

    def _scorer(self, **fields: Any) -> Scorer:
        thresholds = self._thresholds(self.numClasses, self._classes.trained)
        return super()._scorer(classes=self._classes, thresholds=thresholds, **fields)

    def _state(self) -> tuple[dict[str, Any], pa.Table | None]:
        state, table = super()._state()
        return state | {"classes": asdict(self._classes)}, table


def transform(scorer: Scorer, dataset: DataFrame, params: ColumnParams) -> DataFrame:
    """Append the outputs that the params give a column name. This starts no job."""
    require_spark(dataset, "transform", ", or use scoreLocal")
    features = FeatureColumns.of(dataset, params, scoring=True)
    conversion = scorer.local_reader.reader.conversion(features.inputs)
    inputs = features.alone()
    if scorer.offset_column:
        inputs.append(find_column(dataset, params, "offsetCol").plain("Offset column", text=False))
    # A projection goes before the UDF, and the optimiser keeps one whose columns are used twice. It
    # makes the packs, so that the UDF need not carry their columns. And it hands the UDF rows:
    # given a columnar scan, Spark 4.3 fails to carry vector columns past it.
    made = features.packed() or [inputs[0].isNull().cast("int")]
    added = {f"added_{uuid.uuid4().hex}": column for column in made}
    marked, columns = dataset.withColumns(added), list(map(sql.col, added))
    uses = list(map(sql.size, columns)) if features.packs else columns * 2
    inputs = [*columns[: len(features.packs)], *inputs, reduce(operator.add, uses)]
    struct = sql.struct(*(column.alias(f"f{index}") for index, column in enumerate(inputs)))

    names = [*(_CLASS_OUTPUTS if scorer.classes else ["prediction"]), *scorer.explanations]
    fields = [StructField(n, DoubleType() if n in _DOUBLE_OUTPUTS else VectorUDT()) for n in names]
    task = partial(_score_batches, scorer, conversion, features.packs, names)
    scored = _apply(task, marked, struct, StructType(fields), conversion.schema.width)
    outputs: dict[str, tuple[Column, dict]] = {name: (scored[name], {}) for name in names}
    if scorer.classes:
        outputs |= _class_columns(scorer.classes, scored)
    return marked.select("*", *_named(outputs, params, dataset.columns)).drop(*added)


def _score_batches(
    scorer: Scorer, conversion: Conversion, packs: Packs, names: list[str], batches: Iterator
) -> Iterator[pa.Array]:
    for batch in batches:
        *columns, _uses = batch.flatten()
        outputs = scorer.score_batch(conversion, unpacked(columns, packs))
        yield pa.StructArray.from_arrays([outputs[name] for name in names], names)


def _class_columns(classes: Classes, scored: Column) -> dict[str, tuple[Column, dict]]:
    """Return a classifier's outputs with the metadata that MLlib and `HistBoostEvaluator` read."""
    ours = {"spark_hist_boost": {"classes": classes.labels}}
    if values := classes.label_attribute.get("vals"):
        ours["spark_hist_boost"]["values"] = values
    vector = ours | {"ml_attr": {"num_attrs": len(classes.labels)}}
    nominal = ours | ({"ml_attr": classes.label_attribute} if classes.label_attribute else {})
    labels = sql.lit(classes.labels).cast(f"array<{classes.label_type}>")
    return {
        "rawPrediction": (scored.rawPrediction, vector),
        "probability": (scored.probability, vector),
        "prediction": (scored.prediction, nominal),
        "predictedLabel": (labels[scored.predictedLabel.cast("int")], {}),
    }


def _named(
    outputs: dict[str, tuple[Column, dict]], params: ColumnParams, existing: list[str]
) -> Iterator[Column]:
    """Yield the outputs whose params give them a name, which must be a new one."""
    taken = {name.lower() for name in existing}
    for output, (column, metadata) in outputs.items():
        if name := params._value(f"{output}Col"):
            if name.lower() in taken:
                raise InputError(f"Column '{name}' exists already. Drop it, or change {output}Col.")
            taken.add(name.lower())
            yield column.alias(name, metadata=metadata)


def _apply(
    task: Task, frame: DataFrame, struct: Column, returned: StructType, width: int
) -> Column:
    """Apply a task that maps Arrow batches of `frame`'s `struct` to batches of type `returned`.

    A row has at most `width` values.
    """
    if VERSION >= (4, 1):
        return _udf(sql.arrow_udf, task, pa.Array, returned)(struct)
    # These versions cannot return a vector within a struct, so it travels as its plain fields.
    vectors = {field.name for field in returned if isinstance(field.dataType, VectorUDT)}
    plain = StructType(
        [StructField(f.name, VectorUDT.sqlType()) if f.name in vectors else f for f in returned]
    )
    given = to_arrow_type(frame.select(struct).schema[0].dataType)
    by_batch = _udf(sql.pandas_udf, partial(_through_pandas, task, given), pd.DataFrame, plain)
    if width <= (longest := longest_batched_row(frame.sparkSession)):
        scored = by_batch(struct)
    else:  # Spark calls both UDFs for every row, so each gets a null for the other's rows.
        is_long, by_row = _count_values(struct, given) > longest, _row_udf(task, given, plain)
        long, short = by_row(sql.when(is_long, struct)), by_batch(sql.when(~is_long, struct))
        scored = sql.coalesce(long, short)
    fields = ((_vector(scored[n]) if n in vectors else scored[n]).alias(n) for n in returned.names)
    return sql.struct(*fields)


def _udf(declare: Any, task: Task, batch_type: Any, returned: StructType) -> Any:
    run = guarded(task)
    # Spark tells the kind of UDF from the annotations.
    run.__annotations__ = dict.fromkeys(["batches", "return"], Iterator[batch_type])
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
    batches = (pa.array([row.asDict(recursive=True)], given) for row in rows)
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


def _from_pandas(table: pd.DataFrame, kind: pa.StructType) -> pa.Array:
    columns = [pa.array(table[field.name], field.type, from_pandas=True) for field in kind]
    return pa.StructArray.from_arrays(columns, list(table))


def _to_pandas(column: pa.Array) -> Any:
    is_vector = pa.types.is_struct(column.type)  # Spark takes an inner struct as a dict.
    return (
        pd.Series(column.to_pylist(), dtype=object)
        if is_vector
        else column.to_numpy(zero_copy_only=False)
    )

"""Explaining a model on a DataFrame. The mathematics is in `serving/explaining/`.

Permutation importance swaps values between rows, which must be strangers however the DataFrame is
sorted or partitioned. So each row gets a key from its content, and the keys deal the rows into
blocks. Equal rows are numbered first, since they would otherwise all meet in one block.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from numbers import Integral
from typing import Any, cast

import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window, types
from pyspark.sql import functions as sql

from spark_hist_boost.data.rows import CENSOR, GROUP, LABEL, OFFSET, WEIGHT, rechunked
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import FeatureColumns, find_column, quoted, require_batch
from spark_hist_boost.ml.params import ColumnParams
from spark_hist_boost.ml.scoring.passes import running, summarise
from spark_hist_boost.serving.classes import Classes, Labels
from spark_hist_boost.serving.explaining.blocks import BLOCK, KEY, Block, BlockReader
from spark_hist_boost.serving.explaining.dependence import Dependence, GridFinder
from spark_hist_boost.serving.explaining.importance import Permutation, block_count
from spark_hist_boost.serving.explaining.inputs import InputFeatures
from spark_hist_boost.serving.explaining.sample import Sample
from spark_hist_boost.serving.explaining.shap import to_shap
from spark_hist_boost.serving.explaining.summary import summary_html
from spark_hist_boost.serving.links import Values
from spark_hist_boost.serving.models import Model
from spark_hist_boost.spark.batches import in_bounded_batches
from spark_hist_boost.spark.compat import to_arrow
from spark_hist_boost.spark.failures import blaming_input

_SAMPLE_CELLS, _LEAST_SAMPLE = 1 << 23, 2000  # A sample of wide rows has fewer of them.


class Explanations:
    """A fitted model that can tell what its predictions depend on."""

    _model: Model

    def permutationImportance(self, dataset: DataFrame, *, seed: int = 0) -> pd.DataFrame:
        """Measure how far the loss rises when each feature takes its value from another row.

        The DataFrame is read once. The result depends neither on the rows' order nor on their
        partitions.

        Parameters
        ----------
        dataset : pyspark.sql.DataFrame
            Rows that the model was not fitted on, with its features and its label. They also need
            its columns of weights, offsets, queries and censoring, if it has any.
        seed : int, default 0
            Chooses which rows swap values.

        Returns
        -------
        pandas.DataFrame
            A row for each `feature`, with its `featureName`, and with the most important first.
            `importance` is the rise in the mean of the model's own loss, and `standardError` its
            standard error. A feature that harms the model has a negative rise, and one that it
            does not use has 0. `attrs` has the name of the `loss`, its value `baseLoss` on the
            rows as they are, and the number of `rows`.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(2000).selectExpr("id % 2 as x", "id % 5 as z", "id % 2 * 4 as label")
        >>> model = HistBoostRegressor(featuresCols=["x", "z"], maxIter=1, stepSize=1).fit(rows)
        >>> model.permutationImportance(rows).round()
           feature featureName  importance  standardError
        0        0           x         8.0            0.0
        1        1           z         0.0            0.0
        """
        if isinstance(seed, bool) or not isinstance(seed, Integral):
            raise InputError(f"seed must be a whole number, not {seed!r}.")
        rows, reader = self._labelled_rows(dataset, "permutationImportance")
        permutation = Permutation.of(self._model, self._explained_params())
        with running(dataset, "Cannot measure the importance") as runner:
            runner.persist(rows)
            rows = in_bounded_batches(rows)
            counted = [
                sql.count("*"),
                *([sql.countDistinct(GROUP)] if GROUP in rows.columns else []),
            ]
            count, *queries = runner.run_once(rows.select(counted).collect, None)[0]
            blocks = block_count(count, queries[0] if queries else None)
            # The number of tasks follows from the rows alone, so that float sums repeat.
            tasks, order = math.ceil(math.sqrt(blocks)), _unit_order(rows)
            dealt = _with_keys(rows, int(seed)).withColumn(
                BLOCK, sql.pmod(order[0], sql.lit(blocks))
            )
            dealt = dealt.repartition(tasks, BLOCK).sortWithinPartitions(BLOCK, *order)
            return permutation.table(summarise(runner, dealt, reader.blocks, permutation, tasks))

    def partialDependence(
        self, dataset: DataFrame, feature: str | int, values: Iterable[Any] | None = None
    ) -> pd.DataFrame:
        """Find the mean prediction if all rows had the same value of one feature.

        The DataFrame is read once.

        Parameters
        ----------
        dataset : pyspark.sql.DataFrame
            Rows as `transform` takes them. The mean is weighted if they have the model's
            `weightCol`.
        feature : str or int
            The name of a feature, or its index in `featureNames`.
        values : list, optional
            The values to try, with None for a missing one. The default is the rows' own: up to 20
            quantiles or commonest categories, and then a missing value if they have one.

        Returns
        -------
        pandas.DataFrame
            A row for each `value`, with the mean `prediction`. Two classes have the second one's
            `probability` instead. Several outputs each have a column, such as `probability_red`,
            `prediction_0` or `quantile_0.9`.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(300).selectExpr("id % 3 as x", "id % 3 * 10 as label")
        >>> model = HistBoostRegressor(featuresCols=["x"], maxIter=1, stepSize=1).fit(rows)
        >>> model.partialDependence(rows, "x").round()
           value  prediction
        0    0.0         0.0
        1    1.0        10.0
        2    2.0        20.0
        """
        require_batch(dataset, "partialDependence")
        params, inputs = self._explained_params(), InputFeatures(self._model.reader)
        slot, present = inputs.slot_of(feature), {name.lower() for name in dataset.columns}
        grid = None if values is None else inputs.read(slot, values)
        is_weighted = (params.get("weightCol") or "").lower() in present
        rows, reader = self._rows(dataset, [OFFSET, WEIGHT] if is_weighted else [OFFSET])
        scorer = self._model.scorer({**params, "intervalCol": ""}, explaining=False)
        with running(dataset, "Cannot find the dependence") as runner:
            rows = in_bounded_batches(runner.in_few_partitions(rows))
            read = partial(_chunks, reader)
            if grid is None:
                runner.persist(rows)
                finder = GridFinder(inputs, slot)
                grid = finder.grid(summarise(runner, rows, read, finder))
            dependence = Dependence(scorer, slot, grid)
            return dependence.table(summarise(runner, rows, read, dependence))

    def toShap(self, frame: Any) -> Any:
        """Explain local rows by their SHAP values, for the plots of the library `shap`.

        Parameters
        ----------
        frame : pandas.DataFrame, or anything else that `scoreLocal` takes
            The rows.

        Returns
        -------
        shap.Explanation
            Its `values` are (rows, features), or (rows, features, outputs) for several classes,
            labels, targets or quantiles. With `base_values` they add up to the raw score, offset
            included. `data` has the features' own numbers and strings.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(100).selectExpr("id as x", "if(id < 50, 0, 10) as label")
        >>> model = HistBoostRegressor(featuresCols=["x"], maxIter=1, stepSize=1).fit(rows)
        >>> explanation = model.toShap([{"x": 20}, {"x": 80}])
        >>> explanation.values.tolist(), explanation.base_values.tolist()
        ([[-5.0], [5.0]], [5.0, 5.0])
        """
        cast(Any, self)._check_local(frame)
        return to_shap(self._model, self._explained_params(), frame)

    def _repr_html_(self) -> str:
        return summary_html(type(self).__name__, self._model, self._explained_params())

    def _sample_to_explain(self, dataset: DataFrame, rows: int = 50_000) -> Sample:
        """Bring up to so many labelled rows to the driver, chosen by content, in one pass."""
        most = min(rows, max(_SAMPLE_CELLS // self._model.schema.width, _LEAST_SAMPLE))
        selected, reader = self._labelled_rows(dataset, "The report")
        with blaming_input("Cannot explain the model"):
            table = to_arrow(_with_keys(selected, 0).orderBy(*_unit_order(selected)).limit(most))
            if not len(table):
                raise InputError("There are no rows to explain the model on.")
        block = reader.read(pa.concat_batches(table.to_batches()))
        if len(block) == most and GROUP in block.roles and (last := int(block.units[-2])):
            block = block.rows(0, last)  # The last query may have been cut short.
        return Sample(self._model, self._explained_params(), block)

    def _explained_params(self) -> dict[str, Any]:
        given, defaults = cast(Any, self)._param_values()
        return defaults | given

    def _labelled_rows(self, dataset: DataFrame, method: str) -> tuple[DataFrame, BlockReader]:
        require_batch(dataset, method)
        return self._rows(dataset, [LABEL, CENSOR, WEIGHT, OFFSET, GROUP])

    def _rows(self, dataset: DataFrame, roles: list[str]) -> tuple[DataFrame, BlockReader]:
        """Select the features, and those of the roles that the model has a column for."""
        params = cast(ColumnParams, self)
        features = FeatureColumns.of(dataset, params, scoring=True)
        names = {role: name for role in roles if (name := params._value(f"{role}Col"))}
        others = (self._role(dataset, role).alias(role) for role in names)
        rows = dataset.select(*features.numbered(), *others)
        if WEIGHT in names:
            rows = rows.where(~sql.col(WEIGHT).eqNullSafe(0))
        conversion = self._model.reader.conversion(features.inputs)
        return rows, BlockReader(conversion, features.packs, names)

    def _role(self, dataset: DataFrame, role: str) -> Column:
        found, link = find_column(dataset, cast(ColumnParams, self), f"{role}Col"), self._model.link
        if role == GROUP:
            return found.hashed()
        if role == LABEL and isinstance(link, Classes):
            return found.labels(link.label_attribute.get("vals"), text=True)
        if role == LABEL and isinstance(link, Labels | Values):
            return found.numbers("Label column")
        return found.plain(f"{role.title()} column", text=False)


def _with_keys(rows: DataFrame, seed: int) -> DataFrame:
    """Add each row's KEY, and mix the seed into the queries' hashes."""
    # Spark's hash skips nulls, so it is also given where they are.
    parts, salt = list[str](), sql.lit(str(seed))
    for field in rows.schema:
        name, is_array = quoted(field.name), isinstance(field.dataType, types.ArrayType)
        parts += [name, f"transform({name}, x -> isnull(x))" if is_array else f"isnull({name})"]
    keyed = rows.withColumn(KEY, sql.expr(f"xxhash64({', '.join(parts)})"))
    occurrence = sql.row_number().over(Window.partitionBy(KEY).orderBy(KEY))
    keyed = keyed.withColumn(KEY, sql.xxhash64(KEY, occurrence, salt))
    if GROUP not in rows.columns:
        return keyed
    return keyed.withColumn(GROUP, sql.when(sql.col(GROUP).isNotNull(), sql.xxhash64(GROUP, salt)))


def _unit_order(rows: DataFrame) -> list[str]:
    """Return the columns that put keyed rows in a random order, with each query's together."""
    return [GROUP, KEY] if GROUP in rows.columns else [KEY]


def _chunks(reader: BlockReader, batches: Iterable[pa.RecordBatch]) -> Iterator[Block]:
    return map(reader.read, rechunked(batches))

"""Scoring a narrow linear model in the JVM, as SQL expressions.

Sending a row to Python costs several times as much as multiplying it. The expressions repeat the
arithmetic of `serving/scorer.py` and `losses/elementary.py` one operation after another, so they
give the same bits. Wide models, those with indicators, and input that needs converting take the UDF
of `transform.py`.

Values are *bound* to columns in steps, by a generator of one row. The optimiser neither inlines
such a column nor moves a filter past it, either of which would copy the margins hundreds of times.
Each step also becomes a method of its own, and the JVM compiles only methods of under 8,000 bytes.

The SQL text holds only numbers and names that are made here. A user's text enters as a literal.
"""

import json
import math
import uuid
from collections.abc import Iterable

import numpy as np
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from spark_hist_boost.data.features import DENSE_VECTOR
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.space import not_finite_message
from spark_hist_boost.losses.classification import CERTAIN
from spark_hist_boost.losses.elementary import _EXP_SERIES, _LN2_HIGH, _LN2_LOW, _LOG2_E, ROUNDER
from spark_hist_boost.ml.columns import FeatureColumns, ResolvedColumn, is_finite
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.conversion import Conversion
from spark_hist_boost.serving.formats.sql import sql_double, sql_text
from spark_hist_boost.serving.schema import NUMBERS, InputColumn, Kind
from spark_hist_boost.serving.scorer import Scorer

_MOST_PRODUCTS = 256  # for a row; with more, planning and compiling outweigh what is saved
_MOST_CLASSES = 12
_PRODUCTS_PER_STEP, _EXPS_PER_STEP = 48, 3
_OURS = "InputError: "  # This marks an error of ours within one of Spark's.
_OVERFLOW = "A row's margin overflows. Scale its features down."


class LinearQuery:
    """A DataFrame that gains the columns of a linear classifier's work, step by step."""

    def __init__(
        self, frame: DataFrame, scorer: Scorer, coefficients: Coefficients, conversion: Conversion
    ) -> None:
        assert isinstance(scorer.link, Classes)
        self.frame = frame
        self.added: list[str] = []  # for the caller to drop
        self._scorer, self._classes = scorer, scorer.link
        self._coefficients, self._conversion = coefficients, conversion
        self._prefix = f"linear_{uuid.uuid4().hex[:12]}_"

    def can_score(self, features: FeatureColumns) -> bool:
        """Return whether the model is narrow, and takes these columns as the numbers they are."""
        conversion, match = self._conversion, self._conversion.match
        changes = conversion.casts, conversion.float32_slots, conversion.missing, match.recodings
        schema = conversion.schema
        has_indicators = (self._coefficients.slots >= schema.width).any()
        return (
            schema.width * len(self._coefficients.intercepts) <= _MOST_PRODUCTS
            and len(self._classes.labels) <= _MOST_CLASSES
            and not (has_indicators or schema.categorical or self._scorer.explanations)
            and not any([*changes, match.moved, features.packs])
            and all(column.kind in (*NUMBERS, Kind.VECTOR) for column in match.columns)
        )

    def outputs(self, features: FeatureColumns, offset: Column | None) -> dict[str, Column]:
        """Take all steps, and return the outputs of `Scorer.score_batch` as columns of `frame`."""
        match = self._conversion.match
        given = zip((features.resolved[index] for index in match.order), match.columns, strict=True)
        inputs = [self._as_doubles(found, column) for found, column in given]
        if offset is not None:
            fault = _refuse(sql_text(self._scorer.offset_fault))
            inputs.append(sql.when(is_finite(offset), offset).otherwise(sql.expr(fault)))
        names = self._new_names(len(inputs))
        named = (column.alias(name) for column, name in zip(inputs, names, strict=True))
        self.frame = self.frame.select("*", *named)

        values, arrays = [], []
        for name, column in zip(names, match.columns, strict=False):
            values += [f"get({name}, {slot})" for slot in range(column.width or 0)] or [name]
            arrays.append(name if column.width else f"array({name})")
        shift = "" if offset is None else f" + {names[-1]}"
        scores = [f"({margin}{shift})" for margin in self._margins(values)]
        # Every feature is multiplied, if only by 0, so one that is not finite spoils every margin.
        are_finite = " and ".join(f"abs({score}) < {sql_double(math.inf)}" for score in scores)
        check = f"if({are_finite}, 0, {_refuse(self._fault_among(arrays))})"
        if self._classes.share(len(scores)):  # The greater of the two exponentials is 1.
            (score,), (small,) = scores, self._exps([f"-abs({scores[0]})"], check)
            scores = [f"-{score}", score]
            exps = [f"if({score} > 0, {small}, 1D)", f"if({score} > 0, 1D, {small})"]
        else:
            peak = f"greatest({sql_double(-math.inf)}, {', '.join(scores)})"
            exps = self._exps([f"{score} - {peak}" for score in scores], check)
        return _class_outputs(self._classes, scores, exps, self._classes.thresholds)

    def _as_doubles(self, found: ResolvedColumn, column: InputColumn) -> Column:
        """Return a double, or an array of doubles that is known to have the width of training."""
        if not column.width:
            return found.column.cast("double")
        if isinstance(found.field.dataType, VectorUDT):
            vector = sql.unwrap_udt(found.column)
            stored, is_dense = vector["values"], vector["type"] == DENSE_VECTOR
            values = sql.when(is_dense, stored).otherwise(vector_to_array(found.column))
        else:
            values = found.column.cast("array<double>")
        title, wanted, width = self._conversion.inputs.title, column.width, found.width()
        if self._conversion.inputs.assembled:
            has = sql.lit(f"{_OURS}The model has {wanted} features, but '{title}' has ")
            is_null = f"{_OURS}Features column '{title}' is null in some rows."
            fault = sql.when(width >= 0, sql.concat(has, width, sql.lit("."))).otherwise(is_null)
        else:
            misfit = f"Feature column '{column.name}' is null or not {wanted} wide in some rows."
            fault = sql.lit(_OURS + misfit)
        return sql.when(width == column.width, values).otherwise(sql.raise_error(fault))

    def _margins(self, values: list[str]) -> list[str]:
        """Sum the products in the order of the slots, and then add the intercepts."""
        coefficients, outputs = self._coefficients, len(self._coefficients.intercepts)
        weights = np.zeros((len(values), outputs))
        weights[coefficients.slots] = coefficients.values
        if coefficients.means is not None:
            fills = np.zeros(len(values))
            fills[coefficients.slots] = coefficients.means
            pairs = zip(values, map(sql_double, fills), strict=True)
            values = [f"nanvl(coalesce({value}, {fill}), {fill})" for value, fill in pairs]
        totals, step = ["0D"] * outputs, _PRODUCTS_PER_STEP // outputs
        for start in range(0, len(values), step):
            for value, row in zip(values[start : start + step], weights[start:], strict=False):
                totals = [
                    f"{t} + {value} * {sql_double(w)}" for t, w in zip(totals, row, strict=True)
                ]
            totals = self._bind(totals)
        intercepts = map(sql_double, coefficients.intercepts)
        return [f"{total} + {last}" for total, last in zip(totals, intercepts, strict=True)]

    def _fault_among(self, arrays: list[str]) -> str:
        """Return the message that names a row's first value that the model cannot use."""
        schema, fills = self._conversion.schema, self._coefficients.means is not None
        before, after = map(sql_text, not_finite_message("\0", takes_missing=fills).split("\0"))
        names = sql_text(json.dumps([schema.name_of(slot) for slot in range(schema.width)]))
        # This counts the commas before NaN or Infinity, since a lambda would not be compiled.
        written = f"array_join(concat({', '.join(arrays)}, array(double(null))), ',', 'NaN')"
        slot = f"size(split(split({written}, '{'I' if fills else '[NI]'}')[0], ',')) - 1"
        name = f"get(from_json({names}, 'array<string>'), {slot})"
        return f"coalesce(concat({before}, {name}, {after}), {sql_text(_OVERFLOW)})"

    def _exps(self, powers: list[str], check: str) -> list[str]:
        """Bind e to each of these powers, none of which is above 0. Evaluate `check` first."""
        exps: list[str] = []
        for start in range(0, len(powers), _EXPS_PER_STEP):
            parts = [part for x in powers[start : start + _EXPS_PER_STEP] for part in _reduced(x)]
            names = self._new_names(len(parts))
            self.frame = self.frame.selectExpr("*", *_aliased(parts, names))
            series = [_exp(*names[first : first + 3]) for first in range(0, len(names), 3)]
            exps += self._bind(series if start else [check, *series])[-len(series) :]
        return exps

    def _bind(self, expressions: list[str]) -> list[str]:
        names = self._new_names(len(expressions))
        fields = ", ".join(_aliased(expressions, names))
        self.frame = self.frame.selectExpr("*", f"inline(array(struct({fields})))")
        return names

    def _new_names(self, count: int) -> list[str]:
        self.added += [f"{self._prefix}{len(self.added) + index}" for index in range(count)]
        return self.added[-count:]


def _class_outputs(
    classes: Classes, scores: list[str], exps: list[str], thresholds: list[float] | None
) -> dict[str, Column]:
    """Return the outputs, given each trained class's margin and its term of the softmax."""
    margins, shares = [sql_double(-CERTAIN)] * len(classes.labels), ["0D"] * len(classes.labels)
    for index, score, exp in zip(classes.trained, scores, exps, strict=True):
        margins[index], shares[index] = score, f"{exp} / ({' + '.join(exps)})"
    scaled = [
        f"{share} / {sql_double(least)}"
        if least
        else f"if({share} > 0, {sql_double(math.inf)}, 0D)"
        for share, least in zip(shares, thresholds or [1.0] * len(shares), strict=True)
    ]
    chosen = f"int(array_position({_array(scaled)}, greatest(0D, {', '.join(scaled)}))) - 1"
    numbers = range(len(shares)) if isinstance(classes.labels[0], str) else classes.labels
    return {
        "rawPrediction": array_to_vector(sql.expr(_array(margins))),
        "probability": array_to_vector(sql.expr(_array(shares))),
        "prediction": sql.expr(f"{_array(map(sql_double, np.array(numbers, float)))}[{chosen}]"),
        "predictedLabel": sql.expr(chosen),
    }


def _reduced(x: str) -> list[str]:
    """Return x, and the `twos` and `rest` into which `elementary.exp` divides it."""
    twos = f"(({x}) * {sql_double(_LOG2_E)} + {sql_double(ROUNDER)} - {sql_double(ROUNDER)})"
    return [x, twos, f"({x}) - {twos} * {sql_double(_LN2_HIGH)} - {twos} * {sql_double(_LN2_LOW)}"]


def _exp(x: str, twos: str, rest: str) -> str:
    """Return the remainder of `elementary.exp`. Java's `pow` is exact for powers of 2."""
    square = f"({rest} * {rest})"

    def four_terms(first: int) -> str:
        a, b, c, d = map(sql_double, _EXP_SERIES[first : first + 4])
        return f"({a} + {b} * {rest} + ({c} + {d} * {rest}) * {square})"

    tail = f"({four_terms(6)} + {four_terms(10)} * ({square} * {square})) * {square} * {square}"
    series = f"(1D + {rest} * (1D + {rest} * ({four_terms(2)} + {tail})))"
    return f"if({x} < -708D, 0D, {series} * pow(2D, {twos}))"


def _refuse(message: str) -> str:
    return f"raise_error(concat('{_OURS}', {message}))"


def _aliased(expressions: list[str], names: list[str]) -> list[str]:
    return [f"{value} as {name}" for value, name in zip(expressions, names, strict=True)]


def _array(items: Iterable[str]) -> str:
    return f"array({', '.join(items)})"

"""MLlib's `StringIndexer`, `OneHotEncoder` and `VectorAssembler`, applied without Spark.

A saved stage becomes a `Step` for each column that it makes. A step gives its column the slot names
and nominal values that MLlib's metadata would have, so the model matches its input as in Spark.
Under `handleInvalid`, "error" raises, "keep" gives a value of its own, and "skip" drops the row.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.features import (
    DENSE_VECTOR,
    PLAIN,
    SPARSE_VECTOR,
    VECTOR_FIELDS,
    Features,
    Row,
    misfits,
    read_columns,
    to_floats,
)
from spark_hist_boost.data.matrix import DenseMatrix, Matrix, SparseMatrix
from spark_hist_boost.errors import InputError
from spark_hist_boost.records import Uncached
from spark_hist_boost.serving.conversion import EXACT_UP_TO
from spark_hist_boost.serving.local import LocalReader, TypedColumn, find_columns, typed_column
from spark_hist_boost.serving.rows import (
    MAX_WIDTH,
    NUMBER_TYPES,
    RowReader,
    Unusual,
    finite_number,
    is_missing,
)
from spark_hist_boost.serving.saved import SavedStage
from spark_hist_boost.serving.schema import NUMBERS, UNKNOWN, InputColumn, Inputs, Kind, Match

_CAST_NUMBER = re.compile(r"-?((0|[1-9]\d*)(\.\d+(E-?\d+)?)?|Infinity)", re.ASCII)  # as Spark casts


@dataclass(frozen=True)
class Step(Uncached, ABC):
    """One column that a stage makes from others."""

    inputs: list[str]
    output: str
    handle_invalid: str

    @abstractmethod
    def describe(self, given: Sequence[InputColumn]) -> InputColumn:
        """Return the output's type and metadata."""

    @abstractmethod
    def apply(self, given: Sequence[TypedColumn]) -> pa.Array:
        """Return the output's values."""

    @abstractmethod
    def apply_to_row(self, cells: list) -> float | list:
        """Return the output for one row's plain values, or raise `Unusual`."""

    def are_valid(self, given: Sequence[TypedColumn]) -> np.ndarray:
        """Return which rows "skip" keeps."""
        return np.ones(len(given[0][1]), np.bool_)

    def _refusal(self, column: InputColumn, fault: str) -> InputError:
        return InputError(
            f"Column '{column.name}' has {fault}, and the pipeline's {type(self).__name__} has "
            "handleInvalid='error'."
        )

    def _check_kind(self, column: InputColumn, *kinds: Kind) -> None:
        if column.kind not in (*kinds, Kind.NULL):
            raise InputError(
                f"Column '{column.name}' is {column.type_in_words}, which the pipeline's "
                f"{type(self).__name__} does not take without Spark."
            )


@dataclass(frozen=True)
class StringIndexer(Step):
    """Gives a value its index among the labels, which are what Spark's cast to a string wrote."""

    labels: list[str]

    @classmethod
    def steps(cls, stage: SavedStage) -> list[Step]:
        (labels,) = stage.table()["labelsArray"].to_pylist()
        return [cls(*step, words) for step, words in zip(_pairs(stage), labels, strict=True)]

    def describe(self, given: Sequence[InputColumn]) -> InputColumn:
        values = [*self.labels, UNKNOWN] if self.handle_invalid == "keep" else self.labels
        return InputColumn(self.output, Kind.NUMBER, "double", nominal={0: values})

    def are_valid(self, given: Sequence[TypedColumn]) -> np.ndarray:
        ((column, values),) = given
        return _are_present(self._codes(column, values)) & _are_present(values)

    def apply(self, given: Sequence[TypedColumn]) -> pa.Array:
        ((column, values),) = given
        codes = self._codes(column, values)
        if codes.null_count and self.handle_invalid != "keep":
            value = values.filter(codes.is_null())[0].as_py()
            fault = "a missing value" if value is None else f"the new value {value!r}"
            raise self._refusal(column, fault)
        return codes.fill_null(len(self.labels)).cast(pa.float64())

    def apply_to_row(self, cells: list) -> float:
        (cell,) = cells
        if type(cell) is str:
            code = self._by_word.get(cell)
        elif type(cell) in (int, float) and abs(cell) < EXACT_UP_TO:
            code = self._by_number.get(cell)
        elif is_missing(cell) and "NaN" not in self._by_word:
            code = None
        else:
            raise Unusual
        if code is None and self.handle_invalid != "keep":
            raise Unusual
        return len(self.labels) if code is None else code

    def _codes(self, column: InputColumn, values: pa.Array) -> pa.Array:
        """Return each value's index, or null."""
        self._check_kind(column, *NUMBERS, Kind.TEXT, Kind.MIXED, Kind.DATE)
        if column.kind in (Kind.NUMBER, Kind.FLOAT):
            codes = self._number_codes(column, values)
        else:
            codes = pc.index_in(values.cast(pa.string()), self._words)
        if column.has_nan and column.kind is not Kind.TEXT and "NaN" in self._by_word:
            return pc.if_else(values.is_null(), pa.scalar(self._by_word["NaN"], "int32"), codes)
        return codes

    def _number_codes(self, column: InputColumn, values: pa.Array) -> pa.Array:
        """Match numbers by value, since pandas makes floats of whole numbers with gaps."""
        numbers = to_floats(values) + 0.0
        known = pa.array(self._by_number, pa.float64())
        codes = pa.array(self._by_number.values(), pa.int32()).take(pc.index_in(numbers, known))
        is_long = np.abs(numbers) >= EXACT_UP_TO
        if pa.types.is_integer(values.type):
            return pc.if_else(is_long, pc.index_in(values.cast(pa.string()), self._words), codes)
        doubtful = codes.filter(is_long).drop_null().to_pylist()
        if any(self.labels[code].lstrip("-").isdecimal() for code in doubtful):
            raise InputError(
                f"Column '{column.name}' has whole numbers that a double cannot tell apart. Give "
                "them as strings, or in a column of integers."
            )
        return codes

    @cached_property
    def _words(self) -> pa.Array:
        return pa.array(self.labels, pa.string())

    @cached_property
    def _by_word(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self.labels)}

    @cached_property
    def _by_number(self) -> dict[float, int]:
        """The codes of the labels that were numbers. One with a fraction may have been a float."""
        found = [
            (w, code) for w, code in reversed(self._by_word.items()) if _CAST_NUMBER.fullmatch(w)
        ]
        with np.errstate(over="ignore"):
            floats = {float(np.float32(w)) + 0.0: code for w, code in found if "." in w}
        return floats | {float(word) + 0.0: code for word, code in found}


@dataclass(frozen=True)
class OneHotEncoder(Step):
    """Gives an index a vector with a 1 in that slot. A missing index gets no vector."""

    categories: int
    drop_last: bool

    @classmethod
    def steps(cls, stage: SavedStage) -> list[Step]:
        (sizes,), drop_last = stage.table()["categorySizes"].to_pylist(), stage.params["dropLast"]
        pairs = zip(_pairs(stage), sizes, strict=True)
        return [cls(*step, size, drop_last) for step, size in pairs]

    @property
    def width(self) -> int:
        """Under "keep", invalid indices are one more category, which is then the last."""
        return self.categories + (self.handle_invalid == "keep") - self.drop_last

    def describe(self, given: Sequence[InputColumn]) -> InputColumn:
        values = given[0].nominal.get(0, [])
        names = [*values, "invalidValues"][: self.width] if len(values) == self.categories else []
        return InputColumn(self.output, Kind.VECTOR, "vector", self.width, names)

    def apply(self, given: Sequence[TypedColumn]) -> pa.Array:
        ((column, values),) = given
        self._check_kind(column, Kind.NUMBER, Kind.FLOAT)
        indices = to_floats(values)
        invalid = (indices < 0) | (indices >= self.categories)
        if invalid.any() and self.handle_invalid != "keep":
            fault = f"{indices[invalid][0]:g}, which is no index below {self.categories}"
            raise self._refusal(column, fault)
        slots = np.where(invalid, self.categories, indices)
        is_hot = slots < self.width
        ones, slots = np.ones(is_hot.sum()), slots[is_hot].astype(np.int32)
        return _vectors(
            SparseMatrix(ones, slots, offsets_of(is_hot), self.width), np.isnan(indices)
        )

    def apply_to_row(self, cells: list) -> list:
        index = finite_number(cells[0])
        if not 0 <= index < self.categories or self.width > MAX_WIDTH:
            raise Unusual
        vector = [0.0] * self.width
        if index < self.width:
            vector[int(index)] = 1.0
        return _Vector(vector)


@dataclass(frozen=True)
class VectorAssembler(Step):
    """Joins numbers and vectors. Null and NaN are invalid, but not a NaN within a vector."""

    @classmethod
    def steps(cls, stage: SavedStage) -> list[Step]:
        params = stage.params
        return [cls(list(params["inputCols"]), params["outputCol"], params["handleInvalid"])]

    def describe(self, given: Sequence[InputColumn]) -> InputColumn:
        """Name the slots as MLlib does. A name is empty where only Spark's metadata had it."""
        names: list[str] = []
        nominal: dict[int, list[str]] = {}
        for name, column in zip(self.inputs, given, strict=True):
            nominal |= {len(names) + slot: values for slot, values in column.nominal.items()}
            if column.kind is Kind.VECTOR:
                slots = column.slot_names or [""] * (column.width or 0)
                names += [slot and f"{name}_{slot}" for slot in slots]
            else:
                names.append(name)
        return InputColumn(self.output, Kind.VECTOR, "vector", len(names), names, nominal)

    def are_valid(self, given: Sequence[TypedColumn]) -> np.ndarray:
        return np.all([_are_present(values) for _, values in given], axis=0)

    def apply(self, given: Sequence[TypedColumn]) -> pa.Array:
        arrays, widths = [], []
        for column, values in given:
            self._check_kind(column, *NUMBERS, Kind.VECTOR)
            present, width = _are_present(values), column.width or PLAIN
            if not present.all() and self.handle_invalid != "keep":
                raise self._refusal(column, "a missing value")
            if column.kind is Kind.VECTOR and not width:  # It encodes one category, and drops that.
                continue
            if width and not present.all():
                blank = _vectors(DenseMatrix(np.full((1, width), np.nan))).cast(values.type)
                places = np.where(present, np.arange(len(values)), len(values))
                values = pa.concat_arrays([values, blank]).take(places)
            if misfits([values], [width]):
                raise InputError(f"Column '{column.name}' has vectors of several widths.")
            arrays.append(values)
            widths.append(width)
        return _vectors(read_columns(arrays, widths).numbers)

    def apply_to_row(self, cells: list) -> list:
        vector = _Vector()
        for cell in cells:
            if type(cell) is _Vector:
                vector += cell
            elif type(cell) in NUMBER_TYPES and (
                self.handle_invalid == "keep" or (cell is not None and cell == cell)
            ):
                vector.append(cell)
            else:
                raise Unusual
        return vector


class _Vector(list):
    """One row's vector that a step made, and whose width is therefore known to be right."""


STAGES: dict[str, Callable[[SavedStage], list[Step]]] = {
    "org.apache.spark.ml.feature.OneHotEncoderModel": OneHotEncoder.steps,
    "org.apache.spark.ml.feature.StringIndexerModel": StringIndexer.steps,
    "org.apache.spark.ml.feature.VectorAssembler": VectorAssembler.steps,
}


@dataclass(frozen=True)
class Pipeline(Uncached):
    """The steps before a model. Only those count that make its input, or that drop rows."""

    steps: list[Step]
    local: LocalReader
    features: list[str]  # the columns that the model reads
    needed: set[str]  # those, and all columns that they are made from

    @classmethod
    def of(cls, steps: Sequence[Step], local: LocalReader) -> "Pipeline":
        made = {step.output.lower(): step.output for step in steps}  # Spark ignores letter case.

        def spelt(names: Sequence[str]) -> list[str]:
            return [made.get(name.lower(), name) for name in names]

        features = spelt(local.columns or [local.vector_column])
        kept, needed = list[Step](), set(features)
        for step in (replace(step, inputs=spelt(step.inputs)) for step in reversed(steps)):
            if step.output in needed:
                needed.update(step.inputs)
            if step.output in needed or step.handle_invalid == "skip":
                kept.insert(0, step)
        return cls(kept, local, features, needed)

    @property
    def skips(self) -> bool:
        return any(step.handle_invalid == "skip" for step in self.steps)

    def read_rows(self, frame: Any) -> tuple[Features, np.ndarray]:
        """Return the features of rows that `LocalReader.normalized` gave, and which are kept."""
        if not isinstance(frame, pd.DataFrame):
            raise InputError("A pipeline reads columns by name. Pass dicts, or a pandas DataFrame.")
        found = dict(zip(self._raw, find_columns(frame, self._raw), strict=True))
        if absent := [name for name in found if found[name] is None and name in self.needed]:
            raise InputError(f"The data lacks the columns {', '.join(map(repr, absent))}.")
        columns = {name: typed_column(name, x) for name, x in found.items() if x is not None}
        kept = np.arange(len(frame))
        for step in self.steps:
            # As in MLlib, a stage such as the label's indexer does nothing without its column.
            if len(kept) and step.handle_invalid == "skip" and columns.keys() >= {*step.inputs}:
                valid = step.are_valid([columns[name] for name in step.inputs])
                kept, columns = (
                    kept[valid],
                    {n: (c, x.filter(valid)) for n, (c, x) in columns.items()},
                )
            if len(kept) and step.output in self.needed:
                given = [columns[name] for name in step.inputs]
                columns[step.output] = step.describe([c for c, _ in given]), step.apply(given)
        if not len(kept):
            return self.local.no_rows(), kept
        described, arrays = zip(*(columns[name] for name in self.features), strict=True)
        return self.local.reader.conversion(self._inputs(described)).read(arrays), kept

    def read_row(self, row: Any, reader: RowReader) -> Row:
        """Read a dict of plain values, or raise one of `UNUSUAL`."""
        if type(row) is not dict or not self._is_as_in_training:
            raise Unusual
        cells = dict(row)
        for step in self.steps:
            if step.output in self.needed:
                cells[step.output] = step.apply_to_row([cells[name] for name in step.inputs])
            elif self.needed.issuperset(step.inputs) or not self.needed.issuperset(row):
                raise Unusual  # The row may have a column for which this step drops it.
        vectors = {
            name: list(cells[name]) for name in self.features if type(cells[name]) is _Vector
        }
        if self.local.columns:
            return reader.read_columns(cells | vectors)
        return reader.read_vector(vectors[self.features[0]])

    @cached_property
    def _raw(self) -> list[str]:
        """The columns that are read, and that no step makes."""
        read = [*(name for step in self.steps for name in step.inputs), *self.features]
        made = {step.output for step in self.steps}
        return [name for name in dict.fromkeys(read) if name not in made]

    def _inputs(self, columns: Sequence[InputColumn]) -> Inputs:
        """Describe the model's input. A slot whose name is not known counts by its position."""
        schema = self.local.reader.schema
        if self.local.columns:
            named = [c if all(c.slot_names) else replace(c, slot_names=()) for c in columns]
            return Inputs(named, "featuresCols")
        (vector,), trained = columns, schema.assembled_names()
        names = [name or trained.get(slot, "") for slot, name in enumerate(vector.slot_names)]
        return Inputs([replace(vector, slot_names=names)], vector.name, assembled=True)

    @cached_property
    def _is_as_in_training(self) -> bool:
        """Whether the steps give the slots and codes of training, from columns of plain values."""
        columns = {name: InputColumn(name, Kind.NUMBER, "double") for name in self._raw}
        for step in self.steps:
            columns[step.output] = step.describe([columns[name] for name in step.inputs])
        try:
            match = Match.of(
                self.local.reader.schema, self._inputs([columns[n] for n in self.features])
            )
        except InputError:
            return False
        return not (match.moved or match.recodings)


def _pairs(stage: SavedStage) -> list[tuple[list[str], str, str]]:
    """Return the fields of a `Step` for each column of a stage that takes one, or several."""
    params = stage.params
    names = [params["inputCol"]] if "inputCol" in params else params["inputCols"]
    outputs = [params["outputCol"]] if "inputCol" in params else params["outputCols"]
    return [([a], b, params["handleInvalid"]) for a, b in zip(names, outputs, strict=True)]


def _are_present(values: pa.Array) -> np.ndarray:
    return ~values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)


def _vectors(matrix: Matrix, absent: np.ndarray | None = None) -> pa.Array:
    """Return the rows as the structs of Spark's VectorUDT."""
    rows = len(matrix)
    if isinstance(matrix, DenseMatrix):
        kind, values, offsets = (
            DENSE_VECTOR,
            matrix.values.ravel(),
            np.arange(rows + 1) * matrix.width,
        )
        slots = pa.LargeListArray.from_arrays(np.zeros(rows + 1, np.int64), np.empty(0, np.int32))
    else:
        kind, values, offsets = SPARSE_VECTOR, matrix.values, matrix.offsets
        slots = pa.LargeListArray.from_arrays(offsets, matrix.slots)
    lists = pa.LargeListArray.from_arrays(offsets, values)
    fields = np.full(rows, kind), np.full(rows, matrix.width), slots, lists
    mask = None if absent is None else pa.array(absent)
    return pa.StructArray.from_arrays(fields, VECTOR_FIELDS, mask=mask)

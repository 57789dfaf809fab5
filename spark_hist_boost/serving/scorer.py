"""The step from rows to named outputs, which `transform`, `scoreLocal` and `serving` share.

A model supplies raw scores, and the link that turns them into outputs (`links.py`). The scorer
reads the rows and their offsets, and gives each output the name of its column.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_hist_boost import quota
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.features import (
    DENSE_VECTOR,
    SPARSE_VECTOR,
    VECTOR_FIELDS,
    Features,
    Row,
    to_floats,
)
from spark_hist_boost.errors import InputError
from spark_hist_boost.records import Uncached
from spark_hist_boost.serving import drift
from spark_hist_boost.serving.conversion import Conversion
from spark_hist_boost.serving.links import Link, Outputs
from spark_hist_boost.serving.local import LocalReader, read_offsets
from spark_hist_boost.serving.rows import UNUSUAL, RowReader, Unusual, finite_number
from spark_hist_boost.serving.stages import Pipeline
from spark_hist_boost.trees.model.predictor import Predictor

Explanations = Mapping[str, Callable[[Features], "RowVectors"]]  # "leaf" and "contribution"

_FEW_ROWS = 64  # Up to this many are read one by one, in less time than pandas takes to start.
_THREAD_ROWS = 2048  # A thread gets at least this many.
_MAX_DENSE_SIZE = 4096  # Longer vectors list only the values that are not 0.
_MAX_VECTOR_SIZE = 2**31 - 1


@dataclass(frozen=True, repr=False)
class Scorer(Uncached):
    """A model with the values of its params, which scores rows in this process.

    `serving.load` gives one. It never changes, so any number of threads may share it.
    """

    local_reader: LocalReader
    link: Link
    raw_scores: Callable[[Features], np.ndarray]  # float64 (scores, rows)
    row_scores: Callable[[Row], np.ndarray] | None = None  # the same, if it is faster for one row
    offset_column: str | None = None
    explanations: Explanations = field(default_factory=dict)
    columns: Mapping[str, str] = field(default_factory=dict)  # by output, another name or none
    pipeline: Pipeline | None = None
    threads: int | None = None

    @cached_property
    def names(self) -> dict[str, str]:
        """By output, the name of its column, for those that have one."""
        made = [*self.link.widths, *self.explanations]
        return {output: name for output in made if (name := self.columns.get(output, output))}

    def score(self, rows: Any) -> dict[str, np.ndarray]:
        """Score rows. The results equal those of `transform`.

        Parameters
        ----------
        rows : dict, list, pandas.DataFrame, pyarrow.Table, numpy.ndarray or SciPy sparse matrix
            A dict is one row, and a list holds rows. Columns are found by name where they have
            names, and otherwise by position.

        Returns
        -------
        dict of str to numpy.ndarray
            An array for each output column, with an entry for each row. If a pipeline's stage has
            `handleInvalid="skip"`, rows may be left out, and "row" has the positions of the others.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostClassifier, serving
        >>> rows = spark.range(100).selectExpr("id as x", "int(id >= 50) as label")
        >>> HistBoostClassifier(featuresCols=["x"], maxIter=1).fit(rows).save("halves")
        >>> serving.load("halves").score([{"x": 20}, {"x": 80}])["probability"].round(2)
        array([[0.55, 0.45],
               [0.45, 0.55]])
        """
        outputs, kept = self._score_plain(rows), None
        if outputs is None:
            outputs, kept = self._score_any(rows)
        if "predictedLabel" in self.names:
            outputs["predictedLabel"] = self.link.labels_of(outputs["predictedLabel"])
        named = {name: outputs[output] for output, name in self.names.items()}
        if self.pipeline and self.pipeline.skips:
            return {"row": np.arange(len(outputs["prediction"])) if kept is None else kept} | named
        return named

    def check(self, rows: Any) -> pd.DataFrame:
        """Compare each feature with what it held in training.

        Parameters
        ----------
        rows : anything that `score` takes
            The new rows.

        Returns
        -------
        pandas.DataFrame
            A row for each feature, with its shares of `missing`, `unknown` and `outOfRange` values
            beside those of training. It is the table that a model's `check` gives in Spark.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor, serving
        >>> rows = spark.range(100).selectExpr("id as x", "id as label")
        >>> HistBoostRegressor(featuresCols=["x"], maxIter=1).fit(rows).save("line")
        >>> serving.load("line").check([{"x": 5}, {"x": 500}])[["featureName", "outOfRange"]]
          featureName  outOfRange
        0           x         0.5
        """
        features, _ = self._read(self.local_reader.normalized(rows))
        return drift.check(self.local_reader.reader, features)

    def score_row(self, row: Any, output: str) -> Any:
        """Return one output for one row of features. A model's `predict` methods call this."""
        if self.offset_column:
            raise InputError(
                f"The model adds column '{self.offset_column}' (offsetCol) to its score, and a "
                "row of features has no offset. Use transform or scoreLocal, or "
                "setOffsetCol(None) to add none."
            )
        outputs = self._score_plain([row])
        return (outputs or self.outputs(self.local_reader.read_row(row), None))[output][0]

    def score_batch(self, conversion: Conversion, columns: list[pa.Array]) -> dict[str, pa.Array]:
        """Return every output for the feature columns, which any offset column follows.

        Vectors are the structs of Spark's VectorUDT, and "predictedLabel" is the class's index.
        `transform` calls this on the executors.
        """
        offsets = None
        if self.offset_column:
            *columns, offsets = columns
        features = conversion.read(columns)
        arrays = {
            name: pa.array(values) if values.ndim == 1 else RowVectors.dense(values).to_arrow()
            for name, values in self.outputs(features, offsets).items()
        }
        return arrays | {name: f(features).to_arrow() for name, f in self.explanations.items()}

    def __repr__(self) -> str:
        features = self.local_reader.reader.schema.width
        return f"Scorer: numFeatures={features}, outputs={list(self.names.values())}"

    def _score_plain(self, rows: Any) -> Outputs | None:
        """Return the outputs of a few rows that `RowReader` can read, or else None."""
        if type(rows) is dict:
            rows = [rows]
        is_listed = type(rows) is list or (type(rows) is np.ndarray and rows.ndim == 2)
        if not is_listed or not 0 < len(rows) <= _FEW_ROWS or self.explanations:
            return None
        try:
            scores = [self._plain_scores(row) for row in rows]
            offsets = np.array(list(map(self._plain_offset, rows))) if self.offset_column else None
        except UNUSUAL:  # A refusal is among these, and the general rules then raise it again.
            return None
        stacked = scores[0] if len(scores) == 1 else np.hstack(scores)
        return self.link.outputs(stacked + 0.0, offsets)

    def _plain_scores(self, row: Any) -> np.ndarray:
        reader = self._row_reader
        read = self.pipeline.read_row(row, reader) if self.pipeline else reader.read(row)
        return self.row_scores(read) if self.row_scores else self.raw_scores(read.features())

    def _plain_offset(self, row: Any) -> float:
        if type(row) is not dict:
            raise Unusual
        return finite_number(row[self.offset_column])

    def _score_any(self, rows: Any) -> tuple[Outputs, np.ndarray | None]:
        """Return the outputs, and the positions of the rows that a pipeline has kept."""
        rows = self.local_reader.normalized(rows)
        features, kept = self._read(rows)
        offsets = read_offsets(rows, self.offset_column) if self.offset_column else None
        if offsets is not None and kept is not None:
            offsets = offsets.take(kept)

        def score_range(bounds: tuple[int, int]) -> Outputs:
            part = features.rows(*bounds)
            outputs = self.outputs(part, None if offsets is None else offsets[slice(*bounds)])
            return outputs | {name: f(part).to_numpy() for name, f in self.explanations.items()}

        most = len(features) // _THREAD_ROWS
        if most < 2 or (threads := min(most, self.threads or quota.cpus())) == 1:
            return score_range((0, len(features))), kept
        cuts = [len(features) * thread // threads for thread in range(threads + 1)]
        with ThreadPoolExecutor(threads) as pool:
            parts = list(pool.map(score_range, pairwise(cuts)))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, kept

    def _read(self, rows: Any) -> tuple[Features, np.ndarray | None]:
        if self.pipeline:
            return self.pipeline.read_rows(rows)
        return self.local_reader.read_rows(rows), None

    def outputs(self, features: Features, offsets: pa.Array | None) -> Outputs:
        """Return all outputs of the link, by their own names."""
        shifts = None if offsets is None else self.checked_offsets(offsets)
        scores = self.raw_scores(features) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        return self.link.outputs(scores, shifts)

    def checked_offsets(self, offsets: pa.Array) -> np.ndarray:
        """Return the offsets as floats, all of which must be finite."""
        if not np.isfinite(numbers := to_floats(offsets)).all():
            raise InputError(self.offset_fault)
        return numbers

    @property
    def offset_fault(self) -> str:
        """The message with which every way of scoring refuses a row's offset."""
        return f"Offset column '{self.offset_column}' is null, NaN or infinite in some rows."

    @cached_property
    def _row_reader(self) -> RowReader:
        return RowReader.of(self.local_reader)


class RowVectors(NamedTuple):
    """A vector of length `size` for each row. The slots that are not listed hold 0."""

    values: np.ndarray  # (rows, slots)
    slots: np.ndarray  # ascending
    size: int

    @classmethod
    def dense(cls, values: np.ndarray) -> "RowVectors":
        return cls(values, np.arange(values.shape[1]), values.shape[1])

    def to_numpy(self) -> np.ndarray:
        if len(self.slots) == self.size:
            return self.values
        dense = np.zeros((len(self.values), self.size))
        dense[:, self.slots] = self.values
        return dense

    def to_arrow(self) -> pa.Array:
        """Return the structs of Spark's VectorUDT, which the JVM then need not convert."""
        rows = len(self.values)
        if self.size <= max(_MAX_DENSE_SIZE, len(self.slots)):
            kind, values = DENSE_VECTOR, self.to_numpy().ravel()
            offsets = pa.array(np.arange(rows + 1) * self.size, pa.int32())
            sizes, indices = pa.nulls(rows, pa.int32()), pa.nulls(rows, pa.list_(pa.int32()))
        else:
            stored = self.values != 0
            kind, values = SPARSE_VECTOR, self.values[stored]
            offsets = pa.array(offsets_of(stored.sum(axis=1)), pa.int32())
            sizes, slots = np.full(rows, self.size, np.int32), self.slots[stored.nonzero()[1]]
            indices = pa.ListArray.from_arrays(offsets, slots.astype(np.int32))
        kinds, lists = np.full(rows, kind, np.int8), pa.ListArray.from_arrays(offsets, values)
        return pa.StructArray.from_arrays([kinds, sizes, indices, lists], VECTOR_FIELDS)


def leaf_vectors(predictor: Predictor, features: Features) -> RowVectors:
    """Return the leaf that each row reaches in each tree."""
    return RowVectors.dense(predictor.leaves(features).T)


class Explainer(Protocol):
    """What computes a model's SHAP values."""

    @property
    def slots(self) -> np.ndarray:
        """The input slots in use, ascending."""

    @property
    def biases(self) -> np.ndarray:
        """One for each score."""

    def contributions(self, features: Features) -> np.ndarray:
        """Return (rows, scores, slots in use + 1), with the bias last."""


@dataclass(frozen=True)
class Contributions:
    """SHAP vectors in the link's blocks. Each has a value for each feature, and then the bias."""

    explainer: Explainer
    width: int
    link: Link

    def __post_init__(self) -> None:
        if self.size > _MAX_VECTOR_SIZE:
            raise InputError(
                f"contributionCol would need {self.size:,} slots, and a vector has at most "
                f"{_MAX_VECTOR_SIZE:,}."
            )

    @property
    def size(self) -> int:
        return self.link.blocks(len(self.explainer.biases)) * (self.width + 1)

    def __call__(self, features: Features) -> RowVectors:
        values = self.link.in_blocks(self.explainer.contributions(features))
        used = np.append(self.explainer.slots, self.width)
        slots = (np.arange(values.shape[1])[:, None] * (self.width + 1) + used).ravel()
        return RowVectors(values.reshape(len(features), len(slots)), slots, self.size)

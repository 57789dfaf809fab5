"""The step from features to named outputs, which `transform`, `scoreLocal` and `predict` share.

A model supplies raw scores. The scorer adds the offsets, and applies the link function or chooses
a class. An output is named as its param is, so "prediction" goes to `predictionCol`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.features import (
    DENSE_VECTOR,
    SPARSE_VECTOR,
    VECTOR_FIELDS,
    Features,
    to_floats,
)
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.classification import CERTAIN, softmax
from spark_hist_boost.losses.elementary import exp_of
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.conversion import Conversion
from spark_hist_boost.serving.local import LocalReader, read_offsets
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.model.shap import Explainer

Outputs = dict[str, np.ndarray]  # by name: (rows,), or (rows, k) for a vector
Explanations = Mapping[str, Callable[[Features], "RowVectors"]]  # "leaf" and "contribution"

_MAX_DENSE_SIZE = 4096  # Longer vectors list only the values that are not 0.
_MAX_VECTOR_SIZE = 2**31 - 1


@dataclass(frozen=True)
class Scorer:
    """A model with the current values of its params. `transform` sends it to the executors."""

    local_reader: LocalReader
    raw_scores: Callable[[Features], np.ndarray]  # float64 (outputs, rows)
    offset_column: str | None = None
    log_link: bool = False  # whether a score is the logarithm of the prediction
    classes: Classes | None = None
    thresholds: list[float] | None = None  # by class
    explanations: Explanations = field(default_factory=dict)

    def score_rows(self, data: Any) -> Outputs:
        """Return every output for rows in this process."""
        rows = self.local_reader.normalized(data)
        features = self.local_reader.read_rows(rows)
        offsets = read_offsets(rows, self.offset_column) if self.offset_column else None
        outputs = self._outputs(features, offsets)
        if self.classes:
            indices = outputs["predictedLabel"].astype(int)
            outputs["predictedLabel"] = np.array(self.classes.labels)[indices]
        return outputs | {name: f(features).to_numpy() for name, f in self.explanations.items()}

    def score_row(self, row: Any, output: str) -> Any:
        """Return one output for one row of features."""
        if self.offset_column:
            raise InputError(
                f"The model adds column '{self.offset_column}' (offsetCol) to its score, and a "
                "row of features has no offset. Use transform or scoreLocal, or "
                "setOffsetCol(None) to add none."
            )
        return self._outputs(self.local_reader.read_row(row), None)[output][0]

    def score_batch(self, conversion: Conversion, columns: list[pa.Array]) -> dict[str, pa.Array]:
        """Return every output for the feature columns, which any offset column follows.

        Vectors are the structs of Spark's VectorUDT, and "predictedLabel" is the class's index.
        """
        offsets = None
        if self.offset_column:
            *columns, offsets = columns
        features = conversion.read(columns)
        arrays = {
            name: pa.array(values) if values.ndim == 1 else RowVectors.dense(values).to_arrow()
            for name, values in self._outputs(features, offsets).items()
        }
        return arrays | {name: f(features).to_arrow() for name, f in self.explanations.items()}

    def _outputs(self, features: Features, offsets: pa.Array | None) -> Outputs:
        scores = self.raw_scores(features) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        if offsets is not None:
            shifts = to_floats(offsets)
            if not np.isfinite(shifts).all():
                raise InputError(
                    f"Offset column '{self.offset_column}' is null, NaN or infinite in some rows."
                )
            scores += shifts
        if self.classes:
            return _class_outputs(self.classes, scores, self.thresholds)
        return {"prediction": exp_of(scores[0]) if self.log_link else scores[0]}


def _class_outputs(classes: Classes, scores: np.ndarray, thresholds: list[float] | None) -> Outputs:
    """Return a classifier's outputs for scores of shape (outputs, rows)."""
    labels, binary = classes.labels, classes.share(len(scores))
    margins = np.full((scores.shape[1], len(labels)), -CERTAIN)
    margins[:, classes.trained] = (np.vstack([-scores, scores]) if binary else scores).T
    probabilities = np.zeros(margins.shape)
    logits = np.vstack([np.zeros_like(scores), scores]) if binary else scores
    probabilities[:, classes.trained] = softmax(logits)[0].T
    with np.errstate(divide="ignore", invalid="ignore"):
        scaled = np.where(probabilities > 0, probabilities / (thresholds or 1.0), 0.0)
    chosen = scaled.argmax(axis=1)
    numbers = np.arange(len(labels)) if isinstance(labels[0], str) else labels
    return {
        "rawPrediction": margins,
        "probability": probabilities,
        "prediction": np.array(numbers, float)[chosen],
        "predictedLabel": chosen.astype(float),
    }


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


@dataclass(frozen=True)
class Contributions:
    """SHAP vectors of `blocks` parts. A part has a value for each feature, and then the bias."""

    explainer: Explainer
    width: int
    blocks: int
    scored: list[int]  # The block of each output. The others are of classes that had no rows.

    def __post_init__(self) -> None:
        if (size := self.blocks * (self.width + 1)) > _MAX_VECTOR_SIZE:
            raise InputError(
                f"contributionCol would need {size:,} slots, and a vector has at most "
                f"{_MAX_VECTOR_SIZE:,}."
            )

    def __call__(self, features: Features) -> RowVectors:
        used = np.append(self.explainer.slots, self.width)
        values = np.zeros((len(features), self.blocks, len(used)))
        values[:, :, -1] = -CERTAIN
        values[:, self.scored] = self.explainer.contributions(features)
        slots = (np.arange(self.blocks)[:, None] * (self.width + 1) + used).ravel()
        size = self.blocks * (self.width + 1)
        return RowVectors(values.reshape(len(features), len(slots)), slots, size)

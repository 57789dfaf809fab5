"""What the labels of all rows add up to, and the classes that follow from it."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.features import to_floats
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.exact import ExactSum

MAX_CLASSES = 1000
_FEW_CLASSES = 20  # up to this many are never taken for ids

Label = float | str | bool


@dataclass(frozen=True)
class LabelMean:
    """For regression."""

    weight: Fraction
    weighted_sum: Fraction

    @classmethod
    def of(cls, rows: Rows) -> "LabelMean":
        weights = np.ones(rows.row_count) if rows.weights is None else rows.weights
        with np.errstate(over="ignore"):
            weighted = weights * to_floats(rows.labels)
        return cls(ExactSum().add(weights).total(), ExactSum().add(weighted).total())

    def __add__(self, other: "LabelMean") -> "LabelMean":
        return LabelMean(self.weight + other.weight, self.weighted_sum + other.weighted_sum)


@dataclass(frozen=True)
class ClassWeights:
    """For classification. Counting stops once there are too many labels for classes."""

    by_label: dict[Label, Fraction]

    @classmethod
    def of(cls, rows: Rows) -> "ClassWeights":
        encoded = rows.labels.dictionary_encode()
        labels = encoded.dictionary[: MAX_CLASSES + 1].to_pylist()
        codes = encoded.indices.to_numpy()
        if rows.weights is None:
            totals = [Fraction(count) for count in np.bincount(codes)[: len(labels)].tolist()]
        else:
            totals = [ExactSum().add(rows.weights[codes == c]).total() for c in range(len(labels))]
        return cls(dict(zip(labels, totals, strict=True)))

    def __add__(self, other: "ClassWeights") -> "ClassWeights":
        if len(self.by_label) > MAX_CLASSES:
            return self
        merged = dict(self.by_label)
        for label, weight in other.by_label.items():
            merged[label] = merged.get(label, 0) + weight
        return ClassWeights(merged)


def class_list(seen: list, rows: int, column: str) -> list[Label]:
    """The classes, in order, given the sorted labels that occur. Ids and amounts are refused."""
    if len(seen) > MAX_CLASSES:
        raise _not_classes(column, f"over {MAX_CLASSES} distinct values")
    if len(seen) > max(_FEW_CLASSES, rows // 2):
        raise _not_classes(column, f"{len(seen)} distinct values in {rows:,} rows")
    if isinstance(seen[0], str):
        return seen
    if set(seen) <= {-1.0, 1.0} and -1.0 in seen:
        return [-1.0, 1.0]
    odd = [label for label in seen if label != int(label) or abs(label) >= MAX_CLASSES]
    if odd and len(seen) > 2:
        raise _not_classes(column, f"values such as {odd[-1]:g}")
    if odd or seen[0] < 0:
        return seen
    return [float(index) for index in range(max(int(seen[-1]) + 1, 2))]


def _not_classes(column: str, evidence: str) -> InputError:
    return InputError(
        f"Label column '{column}' has {evidence}, so it holds ids or amounts rather than classes. "
        f"Use HistBoostRegressor for amounts. Classes are at most {MAX_CLASSES} strings, or whole "
        f"numbers below {MAX_CLASSES}."
    )


def encode_labels(labels: pa.Array, seen: list[Label] | None) -> np.ndarray:
    """Each label's place in `seen`; for regression, where that is None, the label itself."""
    if seen is not None:
        labels = pc.index_in(labels, value_set=pa.array(seen, labels.type))
    return to_floats(labels).copy()

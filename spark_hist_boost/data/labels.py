"""What the labels of all rows add up to, and the classes that follow from it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.features import to_floats
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.exact import ExactSum, weighted_sum
from spark_hist_boost.losses.loss import NEGATIVE, NO_CLASS, TOP_GRADE, UNGRADED, ZERO

MAX_CLASSES = 1000
_FEW_CLASSES = 20  # up to this many are never taken for ids

Label = float | str | bool


@dataclass(frozen=True)
class LabelMean:
    """For regression and ranking."""

    weight: Fraction
    weighted_sum: Fraction
    unusual: Counter[str]  # how many rows have each kind of label that some losses refuse

    @classmethod
    def of(cls, rows: Rows) -> "LabelMean":
        labels, weights = to_floats(rows.labels), rows.weights_or_ones
        ungraded = labels != np.rint(labels).clip(0, TOP_GRADE)
        kinds = {NEGATIVE: labels < 0, ZERO: labels == 0, UNGRADED: ungraded}
        unusual = Counter({kind: int(np.count_nonzero(own)) for kind, own in kinds.items()})
        return cls(ExactSum().add(weights).total(), weighted_sum(labels, weights).total(), unusual)

    def __add__(self, other: "LabelMean") -> "LabelMean":
        sums = self.weight + other.weight, self.weighted_sum + other.weighted_sum
        return LabelMean(*sums, self.unusual + other.unusual)


@dataclass(frozen=True)
class ClassWeights:
    """For classification. Counting stops once there are too many labels for classes."""

    by_label: dict[Label, Fraction]

    @classmethod
    def of(cls, rows: Rows) -> "ClassWeights":
        encoded = rows.labels.dictionary_encode()
        labels = encoded.dictionary[: MAX_CLASSES + 1].to_pylist()
        codes = encoded.indices.to_numpy()
        counts = np.bincount(codes)[: len(labels)]
        if rows.weights is None:
            totals = [Fraction(count) for count in counts.tolist()]
        else:
            short_codes = np.minimum(codes, len(labels)).astype(np.uint16)  # these sort by radix
            ordered = rows.weights[short_codes.argsort(kind="stable")]
            *by_class, _uncounted = np.split(ordered, counts.cumsum())
            totals = [ExactSum().add(weights).total() for weights in by_class]
        return cls(dict(zip(labels, totals, strict=True)))

    @property
    def weight(self) -> Fraction:
        return sum(self.by_label.values(), Fraction())

    def __add__(self, other: "ClassWeights") -> "ClassWeights":
        if len(self.by_label) > MAX_CLASSES:
            return self
        merged = dict(self.by_label)
        for label, weight in other.by_label.items():
            merged[label] = merged.get(label, 0) + weight
        return ClassWeights(merged)


def refuse_labels(counts: Counter[str], kinds: Iterable[str], column: str, user: str) -> None:
    """`user` names the loss or metric that has no use for these kinds."""
    for kind in kinds:
        if count := counts[kind]:
            raise InputError(
                f"Label column '{column}' is {kind} in {count:,} row{'s' * (count > 1)}, "
                f"which {user} does not allow."
            )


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
        labels = pc.index_in(labels, value_set=pa.array(seen, labels.type)).fill_null(NO_CLASS)
    return to_floats(labels).copy()

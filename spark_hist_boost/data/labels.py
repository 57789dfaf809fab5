"""Summaries of the labels, which merge by `+`, and the checks and classes that follow from them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.features import to_floats
from spark_hist_boost.data.rows import Rows, label_array, label_values
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.elementary import exp_of, log_of
from spark_hist_boost.losses.exact import ExactSum, weighted_sum
from spark_hist_boost.losses.loss import NEGATIVE, NO_CLASS, NOT_BINARY, TOP_GRADE, UNGRADED, ZERO

MAX_CLASSES = 1000
_FEW_CLASSES = 20  # up to this many are never taken for ids
_LARGEST = Fraction(2**1000)

Label = float | str | bool


@dataclass(frozen=True)
class GeometricMean:
    """The geometric mean of positive values. Unlike a plain mean, it barely follows outliers."""

    count: int = 0
    sum_of_logs: Fraction = Fraction()

    @classmethod
    def of(cls, values: np.ndarray | None) -> "GeometricMean":
        if values is None:
            return cls()
        return cls(len(values), ExactSum().add(log_of(values)).total())

    @property
    def mean_log(self) -> float:
        return float(self.sum_of_logs / max(self.count, 1))

    @property
    def value(self) -> float:
        """The mean, or 1 where there are no values."""
        return float(exp_of(np.array(self.mean_log))) if self.mean_log else 1.0

    def __add__(self, other: "GeometricMean") -> "GeometricMean":
        return GeometricMean(self.count + other.count, self.sum_of_logs + other.sum_of_logs)


@dataclass(frozen=True)
class LabelMean:
    """The exact sums of numeric labels and their weights, for regression and ranking."""

    weight: Fraction
    weighted_sum: Fraction
    positive_weight: Fraction  # of the rows whose labels are above 0
    unusual: Counter[str]  # see `count_unusual`
    typical_weight: GeometricMean
    typical_positive: GeometricMean  # of the labels above 0
    typical_positive_weight: GeometricMean  # of those labels' weights

    @classmethod
    def of(cls, rows: Rows) -> "LabelMean":
        labels, weights = to_floats(rows.labels), rows.weights_or_ones
        positive = labels > 0
        return cls(
            ExactSum().add(weights).total(),
            weighted_sum(labels, weights).total(),
            ExactSum().add(weights[positive]).total(),
            count_unusual(labels),
            GeometricMean.of(rows.weights),
            GeometricMean.of(labels[positive]),
            GeometricMean.of(None if rows.weights is None else weights[positive]),
        )

    def __add__(self, other: "LabelMean") -> "LabelMean":
        return LabelMean(**_added(vars(self), vars(other)))

    def as_classes(self) -> "ClassWeights":
        """Return the summary of labels that are 0 or 1, as two classes."""
        by_label: dict[Label, Fraction] = {0.0: self.weight - self.positive_weight}
        both, ones = self.typical_weight, self.typical_positive_weight
        zeros = GeometricMean(both.count - ones.count, both.sum_of_logs - ones.sum_of_logs)
        return ClassWeights(by_label | {1.0: self.positive_weight}, {0.0: zeros, 1.0: ones})


@dataclass(frozen=True)
class ClassWeights:
    """The total weight of each class. Counting stops once there are too many for classes."""

    by_label: dict[Label, Fraction]
    typical_weights: dict[Label, GeometricMean]  # empty where the rows have no weights

    @classmethod
    def of(cls, rows: Rows) -> "ClassWeights":
        encoded = rows.labels.dictionary_encode()
        labels = encoded.dictionary[: MAX_CLASSES + 1].to_pylist()
        codes = encoded.indices.to_numpy()
        counts = np.bincount(codes)[: len(labels)]
        if rows.weights is None:
            return cls(dict(zip(labels, map(Fraction, counts.tolist()), strict=True)), {})
        short_codes = np.minimum(codes, len(labels)).astype(np.uint16)  # these sort by radix
        ordered = rows.weights[short_codes.argsort(kind="stable")]
        by_class = dict(zip(labels, np.split(ordered, counts.cumsum()), strict=False))
        totals = {label: ExactSum().add(part).total() for label, part in by_class.items()}
        return cls(totals, {label: GeometricMean.of(part) for label, part in by_class.items()})

    @property
    def weight(self) -> Fraction:
        return sum(self.by_label.values(), Fraction())

    def __add__(self, other: "ClassWeights") -> "ClassWeights":
        if len(self.by_label) > MAX_CLASSES:
            return self
        totals = _added(self.by_label, other.by_label)
        return ClassWeights(totals, _added(self.typical_weights, other.typical_weights))


@dataclass(frozen=True)
class Targets:
    """The sums of labels that are vectors, for each entry."""

    columns: list[LabelMean]

    @classmethod
    def of(cls, rows: Rows) -> "Targets":
        width = rows.labels.type.list_size
        return cls([LabelMean.of(one_target(target, rows)) for target in range(width)])

    @property
    def weight(self) -> Fraction:
        return self.columns[0].weight

    def __add__(self, other: "Targets") -> "Targets":
        return Targets([a + b for a, b in zip(self.columns, other.columns, strict=True)])


LabelSummary = type[LabelMean] | type[ClassWeights] | type[Targets]


def one_target(target: int, rows: Rows) -> Rows:
    """Return the training rows with one entry of their vector labels as the label."""
    return replace(rows, labels=label_array(label_values(rows.labels)[:, target]), validation=None)


def typical_labels(labels: LabelMean | Targets) -> np.ndarray:
    """Return two labels of the kind that these are: their mean, and a typical positive one."""
    if isinstance(labels, Targets):
        return np.column_stack(list(map(typical_labels, labels.columns)))
    mean = min(max(labels.weighted_sum / labels.weight, -_LARGEST), _LARGEST)
    return np.array([float(mean), labels.typical_positive.value])


def class_list(seen: list, rows: int, column: str) -> list[Label]:
    """Return the classes in order, given the sorted labels that occur. Refuse ids and amounts."""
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


def encode_labels(labels: pa.Array, seen: list[Label] | None) -> np.ndarray:
    """Return each label's index in `seen`. For regression that is None, and labels are kept."""
    if seen is not None:
        labels = pc.index_in(labels, value_set=pa.array(seen, labels.type)).fill_null(NO_CLASS)
    return label_values(labels).copy()


def count_unusual(labels: np.ndarray) -> Counter[str]:
    """Count the labels of each kind that some loss or metric refuses."""
    ungraded = labels != np.rint(labels).clip(0, TOP_GRADE)
    kinds = {NEGATIVE: labels < 0, ZERO: labels == 0, UNGRADED: ungraded}
    kinds[NOT_BINARY] = (labels != 0) & (labels != 1)
    return Counter({kind: int(np.count_nonzero(mask)) for kind, mask in kinds.items()})


def refuse_labels(counts: Counter[str], kinds: Iterable[str], column: str, user: str) -> None:
    """Raise an InputError if any label is of these kinds. `user` names the loss or metric."""
    for kind in kinds:
        if count := counts[kind]:
            raise InputError(
                f"Label column '{column}' is {kind} in {count:,} row{'s' if count > 1 else ''}, "
                f"which {user} does not allow."
            )


def check_labels(labels: LabelMean | Targets, kinds: Iterable[str], column: str, user: str) -> None:
    """Apply `refuse_labels` to a summary. An entry of a vector is named as `column[index]`."""
    if isinstance(labels, LabelMean):
        refuse_labels(labels.unusual, kinds, column, user)
    else:
        for target, summary in enumerate(labels.columns):
            refuse_labels(summary.unusual, kinds, f"{column}[{target}]", user)


def _added(first: dict, second: dict) -> dict:
    return first | {key: first[key] + new if key in first else new for key, new in second.items()}


def _not_classes(column: str, evidence: str) -> InputError:
    return InputError(
        f"Label column '{column}' has {evidence}, so it holds ids or amounts rather than classes. "
        f"Use HistBoostRegressor for amounts. Classes are at most {MAX_CLASSES} strings, or whole "
        f"numbers below {MAX_CLASSES}."
    )

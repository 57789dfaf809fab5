"""The links of classifiers: one choice among classes, or several labels that are each 0 or 1."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from spark_hist_boost.compiled import PromptKernel
from spark_hist_boost.data.features import PLAIN
from spark_hist_boost.data.labels import Label
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.classification import CERTAIN
from spark_hist_boost.losses.elementary import exp
from spark_hist_boost.serving.formats import terms
from spark_hist_boost.serving.formats.terms import Term, at_most, where
from spark_hist_boost.serving.links import (
    EXP_STEPS,
    Link,
    Outputs,
    Params,
    State,
    Terms,
    exponentials,
    vector_metadata,
)
from spark_hist_boost.serving.schema import UNKNOWN
from spark_hist_boost.trees.model.formats.portable import Task


@dataclass(frozen=True)
class Classes(Link):
    """The classes, in the order of the probability vector. "predictedLabel" is a class's index."""

    kind = "classes"

    labels: list[Label]
    trained: list[int]  # The indices of the classes that had rows. Only they have scores.
    label_type: str  # as Spark SQL writes it
    label_attribute: dict[str, Any]  # the label column's nominal metadata, if it had any
    thresholds: list[float] | None = None  # by class; `given` sets them

    @property
    def widths(self) -> dict[str, int]:
        count = len(self.labels)
        vectors = {"rawPrediction": count, "probability": count}
        return vectors | {"prediction": PLAIN, "predictedLabel": PLAIN}

    @property
    def metadata(self) -> dict[str, State]:
        ours: State = {"spark_hist_boost": {"classes": self.labels}}
        if values := self.label_attribute.get("vals"):
            ours["spark_hist_boost"]["values"] = values
        vector = ours | vector_metadata(len(self.labels))
        nominal = ours | ({"ml_attr": self.label_attribute} if self.label_attribute else {})
        return {"rawPrediction": vector, "probability": vector, "prediction": nominal}

    @property
    def limitations(self) -> dict[str, str]:
        fault = "An export cannot choose the class by thresholds."
        return {"thresholds": fault} if len(set(self.thresholds or ())) > 1 else {}

    def check_codes(self, name: str, values: Sequence[str]) -> None:
        """Raise if a warm start's label column gives a code to another value than training did."""
        trained_values = self.label_attribute.get("vals", ())
        for code, (trained, given) in enumerate(zip(trained_values, values, strict=False)):
            if trained != given and UNKNOWN not in (trained, given):
                raise InputError(
                    f"Label column '{name}' has the code {code} for {given!r}, and the initial "
                    f"model for {trained!r}. Index it with that model's fitted indexer."
                )

    def share(self, outputs: int) -> bool:
        """Return whether two classes share one score, which is the second's log-odds."""
        return outputs < len(self.trained)

    def suits(self, scores: int) -> bool:
        ascend = all(a < b for a, b in pairwise([-1, *self.trained, len(self.labels)]))
        return ascend and scores > 0 and len(self.trained) in (scores, max(scores, 2))

    def given(self, params: Params) -> Self:
        """Take the param `thresholds`, or else the equivalent of `threshold` for two classes."""
        count = len(self.labels)
        if (given := params.get("thresholds")) is not None:
            if len(given) != count:
                raise InputError(f"thresholds has {len(given)} values, for {count} classes.")
            return replace(self, thresholds=list(given))
        pair = [0, 1] if count == 2 else self.trained
        if (threshold := params.get("threshold")) is None or len(pair) != 2:
            return self
        thresholds = [1.0] * count
        thresholds[pair[0]], thresholds[pair[1]] = 1 - threshold, threshold
        return replace(self, thresholds=thresholds)

    def _outputs(self, scores: np.ndarray) -> Outputs:
        rows, classes = scores.shape[1], len(self.labels)
        outputs = {
            "rawPrediction": np.empty((rows, classes)),
            "probability": np.empty((rows, classes)),
            "prediction": np.empty(rows),
            "predictedLabel": np.empty(rows),
        }
        _classify(rows * classes * EXP_STEPS, scores, *self._tables, *outputs.values())
        return outputs

    def _formula(self, scores: Term, count: int) -> Terms:
        def scaled(share: Term, threshold: Term) -> Term:
            ratio = where(at_most(threshold, 0), np.inf, share / threshold)
            return where(at_most(share, 0), 0.0, ratio)

        _, thresholds, predictions = self._tables
        shares = self._softmax(scores, count)
        index = terms.argmax(terms.each(scaled, shares, thresholds) if self.thresholds else shares)
        is_text = isinstance(self.labels[0], str)
        prediction = index if is_text else terms.take(index, predictions)
        return {"prediction": prediction, "probability": shares}

    def _softmax(self, scores: Term, count: int) -> Term:
        """Return the probabilities, with 0 for each class that had no rows."""
        zero = terms.stack([0.0])
        logits = terms.concatenate([zero, scores]) if self.share(count) else scores
        greatest = terms.greatest(logits)
        odds = terms.each(lambda logit: terms.any_exp(logit - greatest), logits)
        total = terms.total(odds)
        shares = terms.each(lambda odd: odd / total, odds)
        places = np.full(len(self.labels), len(self.trained))
        places[self.trained] = np.arange(len(self.trained))
        return terms.pick(terms.concatenate([shares, zero]), places)

    def labels_of(self, predicted: np.ndarray) -> np.ndarray:
        return self._label_array[predicted.astype(int)]

    def blocks(self, scores: int) -> int:
        return 1 if self.share(scores) else len(self.labels)

    def in_blocks(self, contributions: np.ndarray) -> np.ndarray:
        rows, scores, values = contributions.shape
        if self.share(scores):
            return contributions
        blocks = np.zeros((rows, len(self.labels), values))
        blocks[:, :, -1] = -CERTAIN
        blocks[:, self.trained] = contributions
        return blocks

    def to_state(self) -> State:
        return {name: value for name, value in asdict(self).items() if name != "thresholds"}

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`trained`, and by class the threshold and the prediction: a number, or else the index."""
        labels = self.labels
        return (
            np.array(self.trained, np.int64),
            np.array(self.thresholds or [1.0] * len(labels), float),
            np.array(range(len(labels)) if isinstance(labels[0], str) else labels, float),
        )

    @cached_property
    def _label_array(self) -> np.ndarray:
        return np.array(self.labels)


@dataclass(frozen=True)
class Labels(Link):
    """Several labels, each with its own log-odds. "predictedLabel" repeats the prediction."""

    kind = "labels"
    task: ClassVar[Task] = "binary"

    count: int
    names: list[str] = field(default_factory=list)  # those of the label's slots, if it had any
    thresholds: list[float] | None = None  # A label is 1 above its own. `given` sets them.

    @property
    def labels(self) -> list[Label]:
        """What the labels are called: their names, or else their indices."""
        return [*self.names] if self.names else [*map(float, range(self.count))]

    @property
    def trained(self) -> list[int]:
        return list(range(self.count))

    @property
    def label_type(self) -> str:
        return "string" if self.names else "double"

    @property
    def widths(self) -> dict[str, int]:
        outputs = "rawPrediction", "probability", "prediction", "predictedLabel"
        return dict.fromkeys(outputs, self.count)

    @property
    def metadata(self) -> dict[str, State]:
        vector = vector_metadata(self.count, self.names)
        vector["spark_hist_boost"] = {"labels": self.labels}
        return dict.fromkeys(["rawPrediction", "probability", "prediction"], vector)

    @property
    def limitations(self) -> dict[str, str]:
        fault = "An export cannot choose the labels by thresholds."
        return {"thresholds": fault} if (self._cuts != 0.5).any() else {}

    def suits(self, scores: int) -> bool:
        return scores == self.count and len(self.names) in (0, scores)

    def given(self, params: Params) -> Self:
        if (given := params.get("thresholds")) is None:
            return self
        if len(given) != self.count:
            raise InputError(f"thresholds has {len(given)} values, for {self.count} labels.")
        if max(given) > 1:
            raise InputError(
                f"With several labels, thresholds are probabilities, and {max(given)} is above 1."
            )
        return replace(self, thresholds=list(given))

    def _outputs(self, scores: np.ndarray) -> Outputs:
        logits = scores.T.copy()
        small = exponentials(-np.abs(logits))  # These are the steps of `_classify` for two classes.
        probability = np.where(logits > 0, 1.0, small) / (1.0 + small)
        prediction = (probability > self._cuts).astype(float)
        found = logits, probability, prediction, prediction
        return dict(zip(self.widths, found, strict=True))

    def _formula(self, scores: Term, count: int) -> Terms:
        def share(logit: Term, small: Term) -> Term:
            return where(at_most(logit, 0), small, 1.0) / (small + 1.0)

        def chosen(share: Term, cut: Term) -> Term:
            return where(at_most(share, cut), 0.0, 1.0)

        small = terms.each(lambda logit: terms.any_exp(terms.minimum(logit, -logit)), scores)
        shares = terms.each(share, scores, small)
        return {"prediction": terms.each(chosen, shares, self._cuts), "probability": shares}

    def labels_of(self, predicted: np.ndarray) -> np.ndarray:
        """Return a list for each row, of the labels that are 1."""
        labels = np.array(self.labels)
        return np.fromiter((labels[row].tolist() for row in predicted == 1), object, len(predicted))

    def to_state(self) -> State:
        return {"count": self.count, "names": self.names}

    @cached_property
    def _cuts(self) -> np.ndarray:
        return np.array(self.thresholds or [0.5] * self.count, float)


@PromptKernel
def _classify(
    scores: np.ndarray,
    trained: np.ndarray,
    thresholds: np.ndarray,
    by_class: np.ndarray,
    margins: np.ndarray,
    probabilities: np.ndarray,
    predictions: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Take the softmax. Two classes share one score `m`: logits 0 and m, and margins -m and m."""
    shared = len(trained) - len(scores)
    for row in range(len(predictions)):
        for index in range(len(thresholds)):
            margins[row, index], probabilities[row, index] = -CERTAIN, 0.0
        if shared:
            margins[row, trained[0]] = -scores[0, row]
        peak, total = 0.0 if shared else -np.inf, 0.0
        for output in range(len(scores)):
            index, score = trained[shared + output], scores[output, row]
            margins[row, index] = probabilities[row, index] = score
            peak = score if score > peak else peak
        for index in trained:
            probabilities[row, index] = exp(probabilities[row, index] - peak)
            total += probabilities[row, index]
        chosen, greatest = 0, 0.0
        for index in trained:
            probabilities[row, index] /= total
            scaled = probabilities[row, index] / thresholds[index]
            if scaled > greatest:
                chosen, greatest = index, scaled
        predictions[row], indices[row] = by_class[chosen], chosen

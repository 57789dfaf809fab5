"""A classifier's classes, and the step from its scores to margins, probabilities and a choice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spark_hist_boost.data.labels import Label
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.classification import CERTAIN, softmax
from spark_hist_boost.serving.outputs import Outputs
from spark_hist_boost.serving.schema import UNKNOWN


@dataclass(frozen=True)
class Classes:
    labels: list[Label]
    trained: list[int]  # the places of those that had rows; only they have scores
    label_type: str  # as Spark SQL writes it
    label_attribute: dict[str, Any]  # the label column's nominal metadata, if it had any

    def check_codes(self, name: str, now: Sequence[str]) -> None:
        """Trees that go on from these classes' must have labels that mean the same."""
        before = self.label_attribute.get("vals", ())
        for code, (was, given) in enumerate(zip(before, now, strict=False)):
            if was != given and UNKNOWN not in (was, given):
                raise InputError(
                    f"Label column '{name}' has the code {code} for {given!r}, and "
                    f"the initial model for {was!r}. Index it with that model's fitted indexer."
                )

    def share(self, outputs: int) -> bool:
        """Whether two classes share one score: the second's log-odds."""
        return outputs < len(self.trained)

    def outputs(self, scores: np.ndarray, thresholds: list[float] | None) -> Outputs:
        """`scores` are (outputs, rows)."""
        binary = self.share(len(scores))
        margins = np.full((scores.shape[1], len(self.labels)), -CERTAIN)
        margins[:, self.trained] = (np.vstack([-scores, scores]) if binary else scores).T
        probabilities = np.zeros(margins.shape)
        logits = np.vstack([np.zeros_like(scores), scores]) if binary else scores
        probabilities[:, self.trained] = softmax(logits)[0].T
        with np.errstate(divide="ignore", invalid="ignore"):
            merits = np.where(probabilities > 0, probabilities / (thresholds or 1.0), 0.0)
        places = merits.argmax(axis=1)
        numbers = np.arange(len(self.labels)) if isinstance(self.labels[0], str) else self.labels
        return {
            "margins": margins,
            "probabilities": probabilities,
            "place": places.astype(float),
            "prediction": np.array(numbers, float)[places],
        }

"""A classifier's classes: their labels, and which of them the model has scores for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from spark_hist_boost.data.labels import Label
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.schema import UNKNOWN


@dataclass(frozen=True)
class Classes:
    """The classes, in the order of the probability vector. The fields are saved by their names."""

    labels: list[Label]
    trained: list[int]  # The indices of the classes that had rows. Only they have scores.
    label_type: str  # as Spark SQL writes it
    label_attribute: dict[str, Any]  # the label column's nominal metadata, if it had any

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

    def suit(self, outputs: int) -> bool:
        """Return whether the trained classes exist, and are as many as so many scores need."""
        ascend = all(a < b for a, b in pairwise([-1, *self.trained, len(self.labels)]))
        return ascend and outputs > 0 and len(self.trained) in (outputs, max(outputs, 2))

    def thresholds(self, params: Mapping[str, Any]) -> list[float] | None:
        """Return the param `thresholds`, or else the equivalent of `threshold` for two classes."""
        count = len(self.labels)
        if (given := params.get("thresholds")) is not None:
            if len(given) != count:
                raise InputError(f"thresholds has {len(given)} values, for {count} classes.")
            return list(given)
        pair = [0, 1] if count == 2 else self.trained
        if (threshold := params.get("threshold")) is None or len(pair) != 2:
            return None
        thresholds = [1.0] * count
        thresholds[pair[0]], thresholds[pair[1]] = 1 - threshold, threshold
        return thresholds

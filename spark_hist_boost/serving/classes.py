"""A classifier's classes: their labels, and which of them the model has scores for."""

from collections.abc import Sequence
from dataclasses import dataclass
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

"""From the param `classWeights` to a factor for each class that has an output.

A classifier's classes, and the step from its scores to margins, probabilities and a choice.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, types
from pyspark.sql import functions as sql

from spark_hist_boost.data.labels import MAX_CLASSES, Label, class_list
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.classification import CERTAIN, softmax
from spark_hist_boost.ml.columns import ResolvedColumn
from spark_hist_boost.ml.transform import Outputs
from spark_hist_boost.serving.schema import UNKNOWN

OUTPUT_TYPES: dict[str, types.DataType] = {
    "margins": VectorUDT(),
    "probabilities": VectorUDT(),
    "place": types.DoubleType(),
    "prediction": types.DoubleType(),
}


@dataclass(frozen=True)
class Classes:
    labels: list[Label]
    trained: list[int]  # the places of those that had rows; only they have scores
    label_type: str  # as Spark SQL writes it
    label_attribute: dict[str, Any]  # the label column's nominal metadata, if it had any

    @classmethod
    def of(cls, seen: list[Label], rows: int, column: ResolvedColumn) -> "Classes":
        name, kind = column.field.name, column.field.dataType
        attribute = column.attribute if column.attribute.get("type") == "nominal" else {}
        declared = attribute.get("num_vals") or len(attribute.get("vals", ()))
        labels: list[Label] = [float(index) for index in range(max(declared, 2))]
        if isinstance(kind, types.BooleanType):
            labels = [False, True]
        elif not (2 <= declared <= MAX_CLASSES and set(seen) <= set(labels)):
            labels, attribute = class_list(seen, rows, name), {}
        label_type = "string" if column.is_text else kind.simpleString()
        return cls(labels, [labels.index(label) for label in seen], label_type, attribute)

    def check_codes(self, column: ResolvedColumn) -> None:
        """Trees that go on from these classes' must have labels that mean the same."""
        before, now = self.label_attribute.get("vals", ()), column.attribute.get("vals", ())
        for code, (was, given) in enumerate(zip(before, now, strict=False)):
            if was != given and UNKNOWN not in (was, given):
                raise InputError(
                    f"Label column '{column.field.name}' has the code {code} for {given!r}, and "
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

    def columns(self, outputs: Column) -> dict[str, tuple[Column, dict]]:
        """Each output param's column and metadata, from a struct of `outputs`."""
        values = {"values": own} if (own := self.label_attribute.get("vals")) else {}
        ours = {"spark_hist_boost": {"classes": self.labels, **values}}  # for HistBoostEvaluator
        vector = ours | {"ml_attr": {"num_attrs": len(self.labels)}}
        nominal = ours | ({"ml_attr": self.label_attribute} if self.label_attribute else {})
        labels = sql.lit(self.labels).cast(f"array<{self.label_type}>")
        return {
            "rawPredictionCol": (outputs.margins, vector),
            "probabilityCol": (outputs.probabilities, vector),
            "predictionCol": (outputs.prediction, nominal),
            "predictedLabelCol": (labels[outputs.place.cast("int")], {}),
        }


def class_weights(
    given: str | list[float] | dict[str, float] | None,
    classes: Classes,
    totals: dict[Label, Fraction],
) -> list[float]:
    """Empty where all are 1."""
    if not given:
        return []
    if isinstance(given, str):
        mean = sum(totals.values(), Fraction()) / len(totals)
        given = [float(mean / totals.get(label, mean)) for label in classes.labels]
    elif isinstance(given, dict):
        by_place = {_place(key, classes.labels): factor for key, factor in given.items()}
        given = [by_place.get(place, 1.0) for place in range(len(classes.labels))]
    if len(given) != len(classes.labels):
        raise InputError(
            f"classWeights has {len(given)} values, for {len(classes.labels)} classes."
        )
    return [given[place] for place in classes.trained]


def _place(key: str, labels: list[Label]) -> int:
    with suppress(ValueError):
        return labels.index(key if isinstance(labels[0], str) else json.loads(key))
    raise InputError(f"classWeights has '{key}', which is not among the classes {labels[:20]}.")

"""From the param `classWeights` to a factor for each class that has an output."""

import json
from contextlib import suppress
from fractions import Fraction

from spark_hist_boost.data.labels import Label
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.classes import Classes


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

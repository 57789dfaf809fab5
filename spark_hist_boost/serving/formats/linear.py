"""The scores of a logistic regression, as terms."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.space import not_finite_message
from spark_hist_boost.serving.formats import terms
from spark_hist_boost.serving.formats.slots import Slots, without
from spark_hist_boost.serving.formats.terms import Term


def linear_scores(coefficients: Coefficients, slots: Slots) -> Term:
    def weights(wanted: np.ndarray) -> np.ndarray:
        return coefficients.values[coefficients.slots.searchsorted(wanted)]

    def checked(value: Term, vector: Term, name: str) -> Term:
        return terms.require(terms.is_finite(vector), value, not_finite_message(name))

    bulk = slots.in_bulk(coefficients.slots)
    alone = reduce(without, (part for _, part, _ in bulk), coefficients.slots)
    names = {raw: column.name for raw, column in zip(slots.raw, slots.columns, strict=True)}
    parts = [
        checked(terms.dot(raw, part - start, weights(part)), raw, names[raw])
        for raw, part, start in bulk
    ]
    values = {slot: slots.value(slot) for slot in alone.tolist()}
    finite = [checked(x, terms.stack([x]), slots.schema.name_of(s)) for s, x in values.items()]
    # The intercepts are the weights of a last feature, which is 1.
    matrix = np.vstack([weights(alone), coefficients.intercepts])
    parts.append(terms.dot(terms.stack([*finite, 1.0]), np.arange(len(matrix)), matrix))
    return _added(parts)


def _added(vectors: Sequence[Term]) -> Term:
    """Add by halves, since Spark's analyser gives up on functions that are nested 100 deep."""
    if not (half := len(vectors) // 2):
        return vectors[0]
    return terms.each(Term.__add__, _added(vectors[:half]), _added(vectors[half:]))

"""The scores of a logistic regression, as terms. They follow `linear/predictor.py`."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow as pa

from spark_hist_boost.linear.expansion import PERIODS, Factor, Periodic
from spark_hist_boost.linear.space import not_finite_message
from spark_hist_boost.serving.formats import categories, terms
from spark_hist_boost.serving.formats.calendar import calendar_parts
from spark_hist_boost.serving.formats.slots import Slots, without
from spark_hist_boost.serving.formats.terms import Term, at_most, is_nan, or_else, where
from spark_hist_boost.serving.linear_model import LinearModel

# Filling a vector's gaps makes it dense. One that had none is filled only up to this many slots.
_MOST_FILLED = 256


def linear_scores(model: LinearModel, slots: Slots) -> Term:
    """Return a vector of the margins."""
    scores = _LinearScores(model, slots)
    return _added([*scores.of_numbers(), *scores.of_gaps(), *scores.of_factors()])


class _LinearScores:
    """The parts of the margins. Each is a vector with a value for each output."""

    def __init__(self, model: LinearModel, slots: Slots) -> None:
        self._slots, self._trimmed = slots, model.reader.trimmed_slots if model.schema.cells else ()
        self._expansion, self._found = model.predictor.expansion, model.coefficients
        self._gaps = np.array(self._expansion.gaps, int)

    def of_numbers(self) -> list[Term]:
        found, slots = self._found, self._slots
        used = found.slots[found.slots < self._expansion.inputs]
        bulk = slots.in_bulk(used)
        alone = reduce(without, (part for _, part, _ in bulk), used)
        parts = [self._of_vector(*placed) for placed in bulk]
        # The intercepts are the weights of a last feature, which is 1.
        values = terms.stack([*map(self._number, alone.tolist()), 1.0])
        return [*parts, _product(values, np.vstack([self._weights(alone), found.intercepts]))]

    def of_gaps(self) -> list[Term]:
        def flag(value: Term) -> Term:
            return where(is_nan(value), 1.0, 0.0)

        bulk = self._slots.in_bulk(self._gaps)
        flags = [terms.each(flag, terms.pick(raw, part - start)) for raw, part, start in bulk]
        alone = reduce(without, (part for _, part, _ in bulk), self._gaps)
        if len(alone):
            flags.append(terms.stack([flag(self._slots.value(slot)) for slot in alone.tolist()]))
        order = self._gaps.searchsorted(np.concatenate([*(part for _, part, _ in bulk), alone]))
        weights = self._weights(self._expansion.inputs + order)
        return [_product(terms.concatenate(flags), weights)] if flags else []

    def of_factors(self) -> list[Term]:
        parts = []
        for start, factor in zip(self._expansion.starts, self._expansion.factors, strict=False):
            # A missing time has the level after the last, whose weights are 0.
            weights = np.pad(self._weights(start + np.arange(len(factor))), ((0, 1), (0, 0)))
            if weights.any():
                level = self._level(factor)
                parts.append(terms.stack([terms.take(level, column) for column in weights.T]))
        return parts

    def _of_vector(self, raw: Term, used: np.ndarray, start: int) -> Term:
        slots, means = self._slots, self._found.means
        index = slots.raw.index(raw)
        name, width = slots.columns[index].name, slots.columns[index].width
        special = np.array([*self._gaps, *self._expansion.vocabularies], int) - start
        may_fill = len(used) <= _MOST_FILLED or ((special >= 0) & (special < width)).any()
        if means is None or not may_fill:
            product = terms.dot(raw, used - start, self._weights(used))
            message = not_finite_message(name, takes_missing=False)
            return terms.require(terms.is_finite(raw), product, message)
        fills = means[self._found.slots.searchsorted(used)]
        values = terms.each(or_else, terms.pick(raw, used - start), fills)
        product = _product(values, self._weights(used))
        return terms.require(terms.is_finite(values), product, not_finite_message(name))

    def _number(self, slot: int) -> Term:
        value, means = self._slots.value(slot), self._found.means
        if means is not None:
            value = or_else(value, float(means[self._found.slots.searchsorted(slot)]))
        if slot in self._expansion.ranges:
            low, high = self._expansion.ranges[slot]
            return terms.minimum(where(at_most(value, low), low, value), high)
        message = not_finite_message(
            self._slots.schema.name_of(slot), takes_missing=means is not None
        )
        return terms.require(terms.is_finite(terms.stack([value])), value, message)

    def _level(self, factor: Factor) -> Term:
        value = self._slots.value(factor.source)
        if isinstance(factor, Periodic):
            (part,) = calendar_parts(factor.calendar, value)
            return or_else(terms.floor(part) - PERIODS[factor.part][0], len(factor))
        other, exact = len(factor.vocabulary), self._slots.schema.exact_categories
        if pa.types.is_string(factor.vocabulary.type):
            value = where(terms.matches(value, "(?s).*"), value, "")  # Null matches nothing.
            value = categories.trimmed(value) if factor.source in self._trimmed else value
            blanks = factor.blank_index.words
            is_missing = at_most(categories.find(value, blanks, exact=False), len(blanks) - 1)
        else:
            is_missing = is_nan(value)
        code = categories.find(value, factor.vocabulary, exact=exact)
        return where(at_most(code, other - 1), code, where(is_missing, other + 1, other))

    def _weights(self, wanted: np.ndarray) -> np.ndarray:
        """Return the coefficients of these terms, with the zeros that the model leaves out."""
        found = self._found
        weights = np.zeros((len(wanted), len(found.intercepts)))
        is_listed = np.isin(wanted, found.slots)
        weights[is_listed] = found.values[found.slots.searchsorted(wanted[is_listed])]
        return weights


def _product(vector: Term, weights: np.ndarray) -> Term:
    return terms.dot(vector, np.arange(len(weights)), weights)


def _added(vectors: Sequence[Term]) -> Term:
    """Add by halves, since Spark's analyser gives up on functions that are nested 100 deep."""
    if not (half := len(vectors) // 2):
        return vectors[0]
    return terms.each(Term.__add__, _added(vectors[:half]), _added(vectors[half:]))

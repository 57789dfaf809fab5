"""A model's scoring, restated as terms: from raw columns to features, scores and outputs.

Each part follows the code that `transform` runs: `Conversion` for the columns, `Predictor` or
`Coefficients` for the scores, and the link for the outputs. Tests hold them to the same answers.
"""

from functools import reduce
from typing import cast

import numpy as np

from spark_hist_boost.data.derived import Calendar, Derivation
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.formats import categories, terms
from spark_hist_boost.serving.formats.calendar import calendar_parts
from spark_hist_boost.serving.formats.linear import linear_scores
from spark_hist_boost.serving.formats.slots import Slots, feature_columns, without
from spark_hist_boost.serving.formats.terms import Column, Forest, Formula, Term
from spark_hist_boost.serving.linear_model import LinearModel
from spark_hist_boost.serving.models import Model, TreeModel
from spark_hist_boost.serving.schema import Kind
from spark_hist_boost.serving.scorer import Scorer
from spark_hist_boost.trees.model.ensemble import LEAF, Ensemble


def formula_of(model: Model, scorer: Scorer) -> Formula:
    """Restate a model. Its scorer has the values of the params."""
    reader, offset_column, offset = scorer.local_reader, scorer.offset_column, None
    columns = feature_columns(model.schema, reader.columns, reader.vector_column)
    slots, link, count = Slots(model.schema, columns), scorer.link, model.outputs
    if isinstance(model, LinearModel):
        scores = linear_scores(model, slots)
    else:
        ensembles = cast(TreeModel, model).ensembles[: 1 + ("interval" in link.widths)]
        scores = terms.concatenate([_tree_scores(one, slots, model.reader) for one in ensembles])
        count = sum(len(one.initial_scores) for one in ensembles)
    if offset_column:
        columns = [*columns, Column(offset_column, Kind.NUMBER)]
        offset = terms.read(columns[-1])
        offset = terms.require(terms.is_finite(terms.stack([offset])), offset, scorer.offset_fault)

    outputs, widths, taken = {}, {}, {column.name.lower() for column in columns}
    for output, term in link.formula(scores, count, offset).items():
        if name := scorer.names.get(output):
            if name.lower() in taken:
                raise InputError(f"Column '{name}' exists already. Change {output}Col.")
            taken.add(name.lower())
            outputs[name], widths[name] = term, link.widths[output]
    if not outputs:
        raise InputError("An export needs an output, but predictionCol is empty.")
    return Formula(list(dict.fromkeys(columns)), outputs, widths)


class _TreeFeatures:
    """What the splits of an ensemble compare, by slot: a number, or an index in a vocabulary."""

    def __init__(self, ensemble: Ensemble, slots: Slots, reader: FeatureReader) -> None:
        self._ensemble, self._slots, self._reader = ensemble, slots, reader
        self._exact = slots.schema.exact_categories
        self._parts: dict[int, list[Term]] = {}  # by the derivation's id

    def __call__(self, slot: int) -> Term:
        ensemble = self._ensemble
        if slot in ensemble.derived.features:
            derivation, part = ensemble.derived.features[slot]
            if id(derivation) not in self._parts:
                self._parts[id(derivation)] = self._derive(derivation)
            return self._parts[id(derivation)][part]
        if slot not in ensemble.vocabularies:
            return self._slots.value(slot)
        value, vocabulary, exact = self._category(slot), ensemble.vocabularies[slot], self._exact
        conventions = ensemble.conventions
        guesses = categories.imported_guesses(conventions, slot, value, vocabulary, exact=exact)
        return categories.find(value, vocabulary, exact=exact, guesses=guesses)

    def _derive(self, derivation: Derivation) -> list[Term]:
        if isinstance(derivation, Calendar):
            return calendar_parts(derivation, self._slots.value(derivation.source))
        value = self._category(derivation.source)
        index = categories.find(value, derivation.vocabulary, exact=self._exact)
        return [terms.take(index, values) for values in derivation.values.T]

    def _category(self, slot: int) -> Term:
        """Return a slot's value. A model of a text file trims strings, if its reader did."""
        value = self._slots.value(slot)
        if self._slots.schema.cells and slot in self._reader.trimmed_slots:
            return categories.trimmed(value)
        return value


def _tree_scores(ensemble: Ensemble, slots: Slots, reader: FeatureReader) -> Term:
    """Gather the features in use into a vector, and walk the trees over it."""
    features, conventions = ensemble.column("feature"), ensemble.conventions
    used = np.unique(features[features != LEAF])
    bulk = slots.in_bulk(without(used, np.array(list(ensemble.vocabularies), int)))
    alone = reduce(without, (part for _, part, _ in bulk), used)
    parts = [terms.pick(raw, part - start) for raw, part, start in bulk]
    # The last value gives the vector a slot, even if no tree has a split.
    parts.append(terms.stack([*map(_TreeFeatures(ensemble, slots, reader), alone.tolist()), 0.0]))
    vector, width = terms.concatenate(parts), len(used) + 1
    order = np.argsort(np.concatenate([*(part for _, part, _ in bulk), alone]))
    places = np.append(order, 0)[used.searchsorted(features)]
    if conventions.missing is not None:
        # The imported trees' thresholds read a second copy, which has NaN for their missing value.
        masked = terms.each(lambda x: categories.unless_missing(conventions, x, x), vector)
        is_imported = ensemble.column("tree") < conventions.missing_trees
        places += width * (is_imported & ~np.isin(features, list(ensemble.vocabularies)))
        vector, width = terms.concatenate([vector, masked]), 2 * width
    return terms.walk(vector, _forest(ensemble, places, width))


def _forest(ensemble: Ensemble, places: np.ndarray, width: int) -> Forest:
    """Lay the trees out over a vector. `places` has each node's slot in it."""
    features, missing_left = ensemble.column("feature"), ensemble.column("missing_left")
    is_split, has_set = features != LEAF, np.isin(features, list(ensemble.vocabularies))
    numeric, tests = is_split & ~has_set, np.zeros(len(features), np.int64)
    # A complex number sorts by both of its parts, much faster than a row of two does.
    keys = np.empty(numeric.sum(), complex)
    keys.real = 2 * places[numeric] + missing_left[numeric]
    keys.imag = ensemble.column("threshold")[numeric]
    keys, tests[numeric] = np.unique(keys, return_inverse=True)
    slots, goes_left = np.divmod(keys.real.astype(np.int64), 2)

    sets: dict[tuple[int, bytes], int] = {}
    listed = ensemble.nodes["categories"].filter(has_set).to_pylist()
    for node, indices in zip(np.flatnonzero(has_set), listed, strict=True):
        sides = np.zeros(len(ensemble.vocabularies[features[node]]) + 1, bool)
        sides[indices], sides[-1] = True, missing_left[node]
        tests[node] = sets.setdefault((places[node], sides.tobytes()), len(keys) + len(sets))

    rights, depths = ensemble.links
    return Forest(
        ensemble.initial_scores,
        width,
        ensemble.roots,
        np.maximum.reduceat(depths, ensemble.roots),
        np.where(is_split, rights - np.arange(len(features)), 0),
        ensemble.column("value"),
        tests,
        np.array([*slots, *(slot for slot, _ in sets)], np.int64),
        keys.imag,
        goes_left.astype(bool),
        [np.frombuffer(sides, bool) for _, sides in sets],
    )

"""An earlier ensemble in the terms of new rows, and joined with the trees that go on from it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.categories import find_categories
from spark_hist_boost.data.features import to_floats
from spark_hist_boost.trees.model.ensemble import LEAF, Ensemble, TreeNode


def translated(
    prior: Ensemble, slots: Mapping[int, int], codes: Mapping[int, np.ndarray]
) -> Ensemble:
    """The same trees, for rows whose features have moved or whose categories have new codes.

    Both are by old slot. `slots` has the new slot, and `codes` the old code for each new one.
    """
    vocabularies, places = dict(prior.vocabularies), {}
    for slot, old_codes in codes.items():
        found = _places(prior, slot, pa.array(old_codes, from_pandas=True))
        known = np.flatnonzero(~np.isnan(found))
        vocabularies[slot], places[slot] = pa.array(known.astype(float)), found[known]
    nodes = [
        node._replace(feature=slots.get(node.feature, LEAF)) for node in _recoded(prior, places)
    ]
    moved = {slots[slot]: words for slot, words in vocabularies.items()}
    ensemble = Ensemble.of(nodes, prior.initial_scores, moved)
    return replace(ensemble, conventions=prior.conventions.moved(slots))


def continued(prior: Ensemble, new: Ensemble) -> Ensemble:
    """The new trees are numbered on from the prior's."""
    vocabularies = prior.vocabularies | new.vocabularies
    for slot in prior.vocabularies.keys() & new.vocabularies.keys():
        both = pa.concat_arrays([prior.vocabularies[slot], new.vocabularies[slot]])
        vocabularies[slot] = both.unique().sort()
    nodes: list[TreeNode] = []
    for part in prior, new:
        nodes += _recoded(part, {s: _places(part, s, vocabularies[s]) for s in part.vocabularies})
    ensemble = Ensemble.of(nodes, prior.initial_scores, vocabularies)
    return replace(ensemble, conventions=prior.conventions)


def _places(ensemble: Ensemble, slot: int, words: pa.Array) -> np.ndarray:
    """Where the ensemble finds these words in the slot's vocabulary; NaN if it does not."""
    vocabulary = ensemble.vocabularies[slot]
    known = ensemble.conventions.as_known(slot, words, vocabulary)
    return to_floats(find_categories(known, vocabulary))


def _recoded(ensemble: Ensemble, places: Mapping[int, np.ndarray]) -> Iterator[TreeNode]:
    """`places` has, for each word of a slot's new vocabulary, its place in the old one.

    NaN is a word that the trees did not know, and it still goes with the missing values.
    """
    for node in (TreeNode(**fields) for fields in ensemble.nodes.to_pylist()):
        if node.categories is not None and (old := places.get(node.feature)) is not None:
            left = np.isin(old, node.categories) | (np.isnan(old) & node.missing_left)
            node = node._replace(categories=np.flatnonzero(left).tolist())
        yield node

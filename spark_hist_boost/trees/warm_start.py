"""One ensemble from an earlier one and the trees that go on from it."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.trees.ensemble import Ensemble, TreeNode


def continued(prior: Ensemble, new: Ensemble) -> Ensemble:
    """The new trees are numbered on from the prior's."""
    vocabularies = prior.vocabularies | new.vocabularies
    for slot in prior.vocabularies.keys() & new.vocabularies.keys():
        both = pa.concat_arrays([prior.vocabularies[slot], new.vocabularies[slot]])
        vocabularies[slot] = both.unique().sort()
    nodes = [node for part in (prior, new) for node in _recoded(part, vocabularies)]
    return Ensemble.of(nodes, prior.initial_scores, vocabularies)


def _recoded(ensemble: Ensemble, vocabularies: dict[int, pa.Array]) -> Iterator[TreeNode]:
    """The categories that a tree did not know still go with the missing values."""
    places, unknown = {}, {}
    for slot, words in ensemble.vocabularies.items():
        places[slot] = pc.index_in(words, value_set=vocabularies[slot]).to_numpy()
        unknown[slot] = np.setdiff1d(np.arange(len(vocabularies[slot])), places[slot]).tolist()
    for node in (TreeNode(**fields) for fields in ensemble.nodes.to_pylist()):
        if node.categories is not None:
            left = places[node.feature][node.categories].tolist()
            node = node._replace(
                categories=sorted(left + unknown[node.feature] * node.missing_left)
            )
        yield node

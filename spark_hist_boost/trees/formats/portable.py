"""A model in terms that all the libraries share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa

from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.ensemble import Ensemble, TreeNode

_LARGEST_CATEGORY = 1 << 16  # a split has a bit for each number up to its largest

Task = Literal["regression", "poisson", "gamma", "tweedie", "binary", "multiclass", "ranking"]
LOGARITHMIC: tuple[Task, ...] = "poisson", "gamma", "tweedie"  # their scores are logs of means

Tree = tuple[list[TreeNode], list[int]]  # its nodes in preorder, and their right children


@dataclass(frozen=True)
class Portable:
    ensemble: Ensemble
    task: Task
    width: int
    names: list[str]  # empty where no slot has a name
    text_slots: list[int]

    @cached_property
    def coded(self) -> dict[int, list]:
        """By ascending slot: the strings, and the numbers that cannot be their own codes."""
        words = {slot: own.to_pylist() for slot, own in self.ensemble.vocabularies.items()}
        coded = {slot: words.get(slot, []) for slot in self.text_slots}
        for slot in words.keys() - coded.keys():
            if not 0 <= words[slot][0] <= words[slot][-1] <= _LARGEST_CATEGORY:
                coded[slot] = list(map(int, words[slot]))
        return dict(sorted(coded.items()))

    def members(self, node: TreeNode) -> np.ndarray:
        """The codes on the other side from the missing values, which unknown ones follow."""
        vocabulary = self.ensemble.vocabularies[node.feature]
        left = np.isin(np.arange(len(vocabulary)), node.categories or [])
        places = np.flatnonzero(left != node.missing_left)
        return places if node.feature in self.coded else vocabulary.to_numpy()[places].astype(int)

    def trees(self) -> Iterator[Tree]:
        """The first ones take in the initial scores."""
        nodes, scores = self.ensemble.nodes.to_pylist(), self.ensemble.initial_scores.tolist()
        if not nodes:
            yield from (([TreeNode(tree, s, 0.0, 0)], [-1]) for tree, s in enumerate(scores))
        roots = self.ensemble.roots.tolist()
        for tree, (root, stop) in enumerate(zip(roots, [*roots[1:], len(nodes)], strict=False)):
            shift = scores[tree] if tree < len(scores) else 0.0
            own = [TreeNode(**node | {"value": node["value"] + shift}) for node in nodes[root:stop]]
            yield own, (self.ensemble.links[0][root:stop] - root).tolist()


def in_preorder(root: int, read: Callable[[int], tuple[TreeNode, list[int]]]) -> Iterator[TreeNode]:
    """`read` gives a foreign node and its children. Its `categories` are codes."""
    stack, seen = [root], set()
    while stack:
        if stack[-1] in seen:
            raise ValueError("a node has two parents")
        seen.add(stack[-1])
        node, children = read(stack.pop())
        stack += reversed(children)
        yield node


def assembled(
    nodes: list[TreeNode],
    initial_scores: np.ndarray,
    words: dict[int, dict[int, str | float]],
    task: Task,
    names: list[str],
    width: int,
) -> Portable:
    """`words` has what each categorical slot's codes stand for."""
    if any(node.feature in words and node.categories is None for node in nodes):
        raise InputError("The model splits a column of categories by a threshold on their codes.")
    vocabularies = {slot: _vocabulary(list(own.values())) for slot, own in words.items()}
    places = {
        slot: dict(zip(sorted(own, key=own.__getitem__), range(len(own)), strict=True))
        for slot, own in words.items()
    }
    for at, node in enumerate(nodes):
        if node.categories is not None:
            nodes[at] = node._replace(
                categories=sorted(map(places[node.feature].__getitem__, node.categories))
            )
    ensemble = Ensemble.of(nodes, initial_scores, vocabularies)
    if not ensemble.is_sound(width):
        raise ValueError("its nodes do not form whole trees")
    text_slots = sorted(slot for slot, own in vocabularies.items() if own.type == pa.string())
    return Portable(ensemble, task, width, names, text_slots)


def _vocabulary(words: list) -> pa.Array:
    if all(isinstance(word, str) for word in words):
        return pa.array(sorted(words), pa.string())
    if any(isinstance(word, str) or word != int(word) or abs(word) >= 2**53 for word in words):
        raise InputError("A feature's categories must be all strings, or all whole numbers.")
    return pa.array(sorted(map(float, words)))

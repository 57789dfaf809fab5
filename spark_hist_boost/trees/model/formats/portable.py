"""A model in terms that all the libraries share, and the steps that both imports take.

An import reads the foreign nodes in preorder, with the library's codes as their categories, and
`assembled` turns those codes into places in sorted vocabularies.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.model.ensemble import LIGHTGBM, Conventions, Ensemble, TreeNode

Task = Literal["regression", "poisson", "gamma", "tweedie", "binary", "multiclass", "ranking"]
LOGARITHMIC: tuple[Task, ...] = "poisson", "gamma", "tweedie"  # their scores are logs of means

Tree = tuple[list[TreeNode], list[int]]  # its nodes in preorder, and their right children
Words = dict[int, dict[float, Any]]  # by categorical slot, what its codes stand for

PASS_FRAME = "Pass frame=, a pandas frame with the columns and categories of training."


@dataclass(frozen=True)
class Portable:
    ensemble: Ensemble
    task: Task
    width: int
    names: list[str]  # empty where no slot has a name
    text_slots: list[int]
    categorical: Sequence[int] = ()  # slots; only those that no tree splits on need be listed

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
    """`read` gives a foreign node and its children."""
    stack, seen = [root], set()
    while stack:
        if stack[-1] in seen:
            raise ValueError("a node has two parents")
        seen.add(stack[-1])
        node, children = read(stack.pop())
        stack += reversed(children)
        yield node


def kept_iterations(wanted: int | None, stored: int) -> int:
    if wanted is not None and wanted not in range(1, stored + 1):
        raise InputError(f"iterations must be from 1 to the model's {stored}, not {wanted!r}.")
    return stored if wanted is None else int(wanted)


def training_columns(
    frame: Any, names: list[str], width: int, written: Callable[[str], str] = str
) -> pd.DataFrame:
    """The frame's features, in the model's order. `written` gives a label as the file has it."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"frame must be a pandas DataFrame, not a {type(frame).__name__}.")
    places = {written(str(label)): place for place, label in enumerate(frame.columns)}
    for name in (name for name in names if name not in places):
        raise InputError(f"frame lacks the model's feature '{name}'.")
    if not names and frame.shape[1] != width:
        raise InputError(f"The model has {width} features, but frame has {frame.shape[1]}.")
    return frame.iloc[:, [places[name] for name in names]] if names else frame


def categories_of(frame: pd.DataFrame) -> dict[int, list]:
    """By the place of each column of pandas categories."""
    kinds = enumerate(frame.dtypes)
    return {p: own.categories.tolist() for p, own in kinds if isinstance(own, pd.CategoricalDtype)}


def assembled(
    nodes: list[TreeNode],
    initial_scores: np.ndarray,
    words: Words,
    conventions: Conventions,
    task: Task,
    names: list[str],
    width: int,
) -> Portable:
    vocabularies = {slot: _vocabulary(list(own.values())) for slot, own in words.items()}
    places = {
        slot: dict(zip(sorted(own, key=own.__getitem__), range(len(own)), strict=True))
        for slot, own in words.items()
    }
    nodes = [
        _with_places(node, places[node.feature], conventions) if node.feature in words else node
        for node in nodes
    ]
    ensemble = replace(Ensemble.of(nodes, initial_scores, vocabularies), conventions=conventions)
    if not ensemble.is_sound(width):
        raise ValueError("its nodes do not form whole trees")
    text_slots = sorted(slot for slot, own in vocabularies.items() if own.type == pa.string())
    return Portable(ensemble, task, width, names, text_slots, sorted(words))


def _with_places(node: TreeNode, places: Mapping[float, int], conventions: Conventions) -> TreeNode:
    """Ordered categories are split by a threshold on their codes, which is a set of them too.

    The number that counts as missing is compared with the code, so 0 makes the first category
    missing. Only LightGBM's sets are exempt.
    """
    codes: set[Any] = set(node.categories or ())
    if node.threshold is not None:
        codes = {code for code in places if code <= node.threshold}
    is_exempt = conventions.library == LIGHTGBM and node.threshold is None
    if node.tree < conventions.missing_trees and not is_exempt:
        codes = (
            codes | {conventions.missing} if node.missing_left else codes - {conventions.missing}
        )
    left = sorted(places[code] for code in codes if code in places)
    return node._replace(threshold=None, categories=left)


def _vocabulary(words: list) -> pa.Array:
    if all(isinstance(word, str) for word in words):
        return pa.array(sorted(words), pa.string())
    if not all(isinstance(word, int | float) and abs(word) < 2**53 for word in words):
        raise InputError("A feature's categories must be all strings, or all numbers below 2^53.")
    return pa.array(sorted(float(word) + 0.0 for word in words))

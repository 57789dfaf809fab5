"""A model in terms that all the libraries share, and the steps that both importers take.

An importer reads the foreign nodes in preorder, with the library's codes as their categories.
`assemble` then turns those codes into indices into sorted vocabularies.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.model.ensemble import LIGHTGBM, Conventions, Ensemble, TreeNode

Task = Literal[
    "regression", "poisson", "gamma", "tweedie", "binary", "multiclass", "ranking", "aft", "cox"
]
LOGARITHMIC: tuple[Task, ...] = "poisson", "gamma", "tweedie"  # Their scores are logs of means.
SURVIVAL: tuple[Task, ...] = "aft", "cox"  # Theirs are logs of times, and of hazard ratios.

Tree = tuple[list[TreeNode], list[int]]  # its nodes in preorder, and their right children
CodeBook = dict[int, dict[float, Any]]  # by categorical slot, what its codes stand for

PASS_FRAME = "Pass frame=, a pandas frame with the columns and categories of training."


@dataclass(frozen=True)
class Portable:
    """An ensemble with its task and features: what an exporter takes and an importer gives."""

    ensemble: Ensemble
    task: Task
    width: int  # with the derived features, which the other libraries take as input
    names: list[str]  # empty where no slot has a name
    text_slots: list[int]
    categorical: Sequence[int] = ()  # Only the slots that no tree splits on must be listed.
    sparse: bool = False  # This and `has_missing` describe training, as in `InputSchema`.
    has_missing: bool = True
    scale: float = 1.0  # for "aft", the standard deviation of the time's logarithm

    @property
    def targets(self) -> int:
        """The number of targets, labels or quantiles, each of which has a score of its own."""
        return 1 if self.task == "multiclass" else len(self.ensemble.initial_scores)

    def trees(self) -> Iterator[Tree]:
        """Yield the trees, with the initial scores added to the first tree of each output."""
        nodes, scores = self.ensemble.nodes.to_pylist(), self.ensemble.initial_scores.tolist()
        if not nodes:
            yield from (([TreeNode(tree, s, 0.0, 0)], [-1]) for tree, s in enumerate(scores))
        roots = self.ensemble.roots.tolist()
        for tree, (root, stop) in enumerate(zip(roots, [*roots[1:], len(nodes)], strict=False)):
            shift = scores[tree] if tree < len(scores) else 0.0
            shifted = [TreeNode(**n | {"value": n["value"] + shift}) for n in nodes[root:stop]]
            yield shifted, (self.ensemble.links[0][root:stop] - root).tolist()


@contextmanager
def parsing(form: str) -> Iterator[None]:
    """Turn whatever a broken file makes its reader raise into one `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        fault = f"{type(error).__name__}: {error}"[:200]
        raise InputError(
            f"This is not a whole model in {form} format ({fault}). Pass the library's own "
            "object, or the content of such a file."
        ) from None


def in_preorder(root: int, read: Callable[[int], tuple[TreeNode, list[int]]]) -> Iterator[TreeNode]:
    """Walk a foreign tree. `read` returns the node with a given id, and its children's ids."""
    stack, seen = [root], set()
    while stack:
        if stack[-1] in seen:
            raise ValueError("a node has two parents")
        seen.add(stack[-1])
        node, children = read(stack.pop())
        stack += reversed(children)
        yield node


def checked_missing(missing: Any) -> float:
    if not isinstance(missing, Real):
        raise InputError(f"missing must be a number, not {missing!r}.")
    return float(missing)


def kept_iterations(wanted: int | None, stored: int) -> int:
    """Validate the `iterations` argument, which defaults to all that are stored."""
    if wanted is not None and wanted not in range(1, stored + 1):
        raise InputError(f"iterations must be from 1 to the model's {stored}, not {wanted!r}.")
    return stored if wanted is None else int(wanted)


def training_columns(
    frame: Any, names: list[str], width: int, written: Callable[[str], str] = str
) -> pd.DataFrame:
    """Return the frame's features in the model's order. `written` spells a name as in the file."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"frame must be a pandas DataFrame, not a {type(frame).__name__}.")
    indices = {written(str(label)): index for index, label in enumerate(frame.columns)}
    if lacking := [name for name in names if name not in indices]:
        raise InputError(f"frame lacks the model's feature '{lacking[0]}'.")
    if not names and frame.shape[1] != width:
        raise InputError(f"The model has {width} features, but frame has {frame.shape[1]}.")
    return frame.iloc[:, [indices[name] for name in names]] if names else frame


def categories_of(frame: pd.DataFrame) -> dict[int, list]:
    """Return the categories of each categorical column, by its index."""
    dtypes = enumerate(frame.dtypes)
    return {i: t.categories.tolist() for i, t in dtypes if isinstance(t, pd.CategoricalDtype)}


def assemble(
    nodes: list[TreeNode],
    initial_scores: np.ndarray,
    code_book: CodeBook,
    conventions: Conventions,
    task: Task,
    names: list[str],
    width: int,
) -> Portable:
    """Build and check the model, from nodes whose categories are the library's codes."""
    vocabularies, indices = {}, {}
    for slot, by_code in code_book.items():
        vocabularies[slot] = _vocabulary(list(by_code.values()))
        indices[slot] = {code: i for i, code in enumerate(sorted(by_code, key=by_code.__getitem__))}
    nodes = [
        _with_indices(n, indices[n.feature], conventions) if n.feature in indices else n
        for n in nodes
    ]
    ensemble = replace(Ensemble.of(nodes, initial_scores, vocabularies), conventions=conventions)
    if not ensemble.is_sound(width):
        raise ValueError("its nodes do not form whole trees")
    text_slots = sorted(slot for slot, words in vocabularies.items() if words.type == pa.string())
    return Portable(ensemble, task, width, names, text_slots, sorted(code_book))


def _with_indices(
    node: TreeNode, indices: Mapping[float, int], conventions: Conventions
) -> TreeNode:
    """Restate a split on codes as a set of indices into the vocabulary.

    Ordered categories are split by a threshold on their codes, which is a set of them too. The
    number that counts as missing is compared with the code, so 0 makes the first category missing.
    Only LightGBM's sets are exempt.
    """
    codes: set[Any] = set(node.categories or ())
    if node.threshold is not None:
        codes = {code for code in indices if code <= node.threshold}
    is_exempt = conventions.library == LIGHTGBM and node.threshold is None
    if node.tree < conventions.missing_trees and not is_exempt:
        marker = {conventions.missing}
        codes = codes | marker if node.missing_left else codes - marker
    left = sorted(indices[code] for code in codes if code in indices)
    return node._replace(threshold=None, categories=left)


def _vocabulary(categories: list) -> pa.Array:
    if all(isinstance(word, str) for word in categories):
        return pa.array(sorted(categories), pa.string())
    if not all(isinstance(word, int | float) and abs(word) < 2**53 for word in categories):
        raise InputError("A feature's categories must be all strings, or all numbers below 2^53.")
    return pa.array(sorted(float(word) + 0.0 for word in categories))

"""An ensemble for people to read."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from spark_hist_boost.trees.model.conventions import OTHER
from spark_hist_boost.trees.model.ensemble import LEAF, Ensemble


def trees_table(ensemble: Ensemble, name_of: Callable[[int], str]) -> pd.DataFrame:
    """A row for each node, in preorder. `docs/models.md` describes the columns."""
    trees, features = ensemble.column("tree"), ensemble.column("feature")
    (right, depth), leaves = ensemble.links, features == LEAF
    roots = ensemble.roots[trees]
    nodes = np.arange(len(trees)) - roots
    outputs = trees % len(ensemble.initial_scores)
    return pd.DataFrame(
        {
            "tree": trees,
            "node": nodes,
            "depth": depth,
            "feature": features,
            "featureName": [None if slot == LEAF else name_of(slot) for slot in features.tolist()],
            "threshold": ensemble.column("threshold"),
            "categories": pd.Series(list(_left_categories(ensemble)), dtype=object),
            "missingLeft": ensemble.column("missing_left"),
            "left": np.where(leaves, -1, nodes + 1),
            "right": np.where(leaves, -1, right - roots),
            "gain": ensemble.column("gain"),
            "cover": ensemble.column("cover"),
            "count": ensemble.column("rows"),
            "value": ensemble.column("value"),
            "output": outputs,
            "initialScore": ensemble.initial_scores[outputs],
        }
    )


def importance_table(trees: pd.DataFrame) -> pd.DataFrame:
    """From `trees_table`: a row for each feature that is split on, by falling gain."""
    by_feature = trees[trees["feature"] != LEAF].groupby(["feature", "featureName"], as_index=False)
    sums = by_feature.agg(gain=("gain", "sum"), cover=("cover", "sum"), count=("gain", "size"))
    return sums.sort_values("gain", ascending=False, kind="stable", ignore_index=True)


def _left_categories(ensemble: Ensemble) -> Iterator[tuple | None]:
    vocabularies = {
        slot: [_shown(word, slot in ensemble.conventions.code_slots) for word in words.to_pylist()]
        for slot, words in ensemble.vocabularies.items()
    }
    categories = ensemble.nodes["categories"].to_pylist()
    for slot, places in zip(ensemble.column("feature").tolist(), categories, strict=True):
        yield None if places is None else tuple(vocabularies[slot][place] for place in places)


def _shown(word: str | float, is_code: bool) -> str | float:
    if is_code and word == OTHER:
        return "other"
    return int(word) if isinstance(word, float) and word.is_integer() else word


def debug_lines(table: pd.DataFrame) -> Iterator[str]:
    """`trees_table` as nested conditions, in the manner of MLlib's `toDebugString`."""
    otherwise: dict[int, str] = {}  # the line that comes before a right child
    for row in table.itertuples():
        indent = "  " * (row.depth + 2)
        if row.node == 0:
            yield f"  Tree {row.tree} (output {row.output}):"
        if row.node in otherwise:
            yield otherwise.pop(row.node)
        if row.feature == LEAF:
            yield f"{indent}Predict: {row.value!r}"
        else:
            left, right = conditions(row)
            yield f"{indent}If ({left})"
            otherwise[row.right] = f"{indent}Else ({right})"


def conditions(row: Any, written: Callable[[float], str] = repr) -> tuple[str, str]:
    """For going left, and for going right."""
    if row.categories is None:
        left, right = f"<= {written(row.threshold)}", f"> {written(row.threshold)}"
    else:
        listed = "{" + ", ".join(map(repr, row.categories)) + "}"
        left, right = f"in {listed}", f"not in {listed}"
    if row.missingLeft:
        return f"{row.featureName} {left} or missing", f"{row.featureName} {right}"
    return f"{row.featureName} {left}", f"{row.featureName} {right} or missing"

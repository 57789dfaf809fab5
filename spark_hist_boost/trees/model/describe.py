"""An ensemble for people to read: a table of nodes, importances, nested text and a picture.

All start from `trees_table`. The picture is SVG, which needs no library to draw or to view.
"""

from collections.abc import Callable, Iterator
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from spark_hist_boost.trees.model.ensemble import LEAF, OTHER, Ensemble

_WIDTH, _HEIGHT = 230, 38  # a node's box, in pixels
_COLUMN, _ROW = 280, 48  # the distance from one box to the next
_MAX_LETTERS = 30  # in a line of a box


def trees_table(ensemble: Ensemble, name_of: Callable[[int], str]) -> pd.DataFrame:
    """Return a row for each node, in preorder. `docs/models.md` describes the columns."""
    trees, features = ensemble.column("tree"), ensemble.column("feature")
    right, depth = ensemble.links
    roots, leaves = ensemble.roots[trees], features == LEAF
    nodes = np.arange(len(trees)) - roots
    outputs = trees % len(ensemble.initial_scores)
    names = {s: ensemble.derived.name_of(s, name_of) for s in np.unique(features[~leaves]).tolist()}
    return pd.DataFrame(
        {
            "tree": trees,
            "node": nodes,
            "depth": depth,
            "feature": ensemble.sources,
            "featureName": list(map(names.get, features.tolist())),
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


def importance_table(trees: pd.DataFrame, name_of: Callable[[int], str]) -> pd.DataFrame:
    """Sum `trees_table` over the splits of each input feature, with the largest gain first."""
    by_feature = trees[trees["feature"] != LEAF].groupby("feature", as_index=False)
    sums = by_feature.agg(gain=("gain", "sum"), cover=("cover", "sum"), count=("gain", "size"))
    sums.insert(1, "featureName", sums["feature"].map(name_of).astype(object))
    return sums.sort_values("gain", ascending=False, kind="stable", ignore_index=True)


def debug_lines(table: pd.DataFrame) -> Iterator[str]:
    """Yield `trees_table` as nested conditions, in the manner of MLlib's `toDebugString`."""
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
            left, right = _conditions(row)
            yield f"{indent}If ({left})"
            otherwise[row.right] = f"{indent}Else ({right})"


class Svg(str):
    """SVG text, which notebooks show as a picture."""

    __slots__ = ()

    def _repr_svg_(self) -> str:
        return str(self)


def draw(tree: pd.DataFrame) -> Svg:
    """Draw one tree's rows of `trees_table`. It grows to the right, with yes above no."""
    nodes = list(tree.itertuples())
    leaves = [node.node for node in nodes if node.feature == LEAF]
    tops = {leaf: 5.0 + _ROW * index for index, leaf in enumerate(leaves)}
    parts = []
    for node in reversed(nodes):
        left = 5 + _COLUMN * node.depth
        if node.feature != LEAF:
            tops[node.node] = (tops[node.left] + tops[node.right]) / 2
            for child, answer in (node.left, "yes"), (node.right, "no"):
                parts.append(_edge(left, tops[node.node], tops[child], answer))
        parts.append(_box(node, left, tops[node.node]))
    width, height = 10 + _COLUMN * tree["depth"].max() + _WIDTH, _ROW * len(leaves)
    return Svg(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="12">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(parts)}</svg>'
    )


def _left_categories(ensemble: Ensemble) -> Iterator[tuple | None]:
    vocabularies = {
        slot: [_shown(word, slot in ensemble.conventions.code_slots) for word in words.to_pylist()]
        for slot, words in ensemble.vocabularies.items()
    }
    categories = ensemble.nodes["categories"].to_pylist()
    for slot, indices in zip(ensemble.column("feature").tolist(), categories, strict=True):
        yield None if indices is None else tuple(vocabularies[slot][index] for index in indices)


def _shown(word: str | float, is_code: bool) -> str | float:
    if is_code and word == OTHER:
        return "other"
    return int(word) if isinstance(word, float) and word.is_integer() else word


def _conditions(row: Any, written: Callable[[float], str] = repr) -> tuple[str, str]:
    """Return the conditions under which a split sends a row left and right."""
    if row.categories is None:
        left, right = f"<= {written(row.threshold)}", f"> {written(row.threshold)}"
    else:
        listed = "{" + ", ".join(map(repr, row.categories)) + "}"
        left, right = f"in {listed}", f"not in {listed}"
    if row.missingLeft:
        return f"{row.featureName} {left} or missing", f"{row.featureName} {right}"
    return f"{row.featureName} {left}", f"{row.featureName} {right} or missing"


def _edge(left: float, top: float, child_top: float, answer: str) -> str:
    start, middle, end = left + _WIDTH, top + _HEIGHT / 2, child_top + _HEIGHT / 2
    return (
        f'<path d="M{start} {middle}h15V{end}H{left + _COLUMN}" fill="none" stroke="#667"/>'
        f'<text x="{start + 20}" y="{end - 4}" fill="#667">{answer}</text>'
    )


def _box(node: Any, left: float, top: float) -> str:
    """Draw a node. A line that is cut short is whole in the tooltip."""
    rows = f"{node.count:,} rows"
    if node.feature == LEAF:
        lines = [f"{node.value:+.5g}", rows]
        fill = "#fde8dc" if node.value > 0 else "#dcebfd"
    else:
        lines = [_conditions(node, "{:.5g}".format)[0], f"gain {node.gain:.4g}, {rows}"]
        fill = "#f3f3f3"
    lines = ["".join(c if c.isprintable() else " " for c in line) for line in lines]
    shown = (s if len(s) <= _MAX_LETTERS else s[: _MAX_LETTERS - 1] + "…" for s in lines)
    texts = (
        f'<text x="{left + 6}" y="{top + 15 * (index + 1)}">{escape(line)}</text>'
        for index, line in enumerate(shown)
    )
    return (
        f'<g><title>{escape("; ".join(lines))}</title><rect x="{left}" y="{top}" width="{_WIDTH}" '
        f'height="{_HEIGHT}" rx="4" fill="{fill}" stroke="#667"/>{"".join(texts)}</g>'
    )

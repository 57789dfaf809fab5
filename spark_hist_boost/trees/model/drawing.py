"""One tree as a picture that needs no library to draw or to view."""

from html import escape
from typing import Any

import pandas as pd

from spark_hist_boost.trees.model.describe import conditions
from spark_hist_boost.trees.model.ensemble import LEAF

_WIDTH, _HEIGHT = 230, 38  # of a node's box
_COLUMN, _ROW = 280, 48  # from one box to the next
_LETTERS = 30  # that fit in a box


class Svg(str):
    """Notebooks show it as a picture."""

    __slots__ = ()

    def _repr_svg_(self) -> str:
        return str(self)


def draw(tree: pd.DataFrame) -> Svg:
    """`tree` is one tree's part of `trees_table`. It grows to the right, with yes above no."""
    nodes = list(tree.itertuples())
    leaves = [node.node for node in nodes if node.feature == LEAF]
    tops = {leaf: 5.0 + _ROW * place for place, leaf in enumerate(leaves)}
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


def _edge(left: float, top: float, child_top: float, answer: str) -> str:
    start, middle, end = left + _WIDTH, top + _HEIGHT / 2, child_top + _HEIGHT / 2
    return (
        f'<path d="M{start} {middle}h15V{end}H{left + _COLUMN}" fill="none" stroke="#667"/>'
        f'<text x="{start + 20}" y="{end - 4}" fill="#667">{answer}</text>'
    )


def _box(node: Any, left: float, top: float) -> str:
    """A line that is cut short is whole in the tooltip."""
    rows = f"{node.count:,} rows"
    if node.feature == LEAF:
        lines, fill = [f"{node.value:+.5g}", rows], "#fde8dc" if node.value > 0 else "#dcebfd"
    else:
        lines, fill = (
            [conditions(node, "{:.5g}".format)[0], f"gain {node.gain:.4g}, {rows}"],
            "#f3f3f3",
        )
    lines = ["".join(c if c.isprintable() else " " for c in line) for line in lines]
    shown = (line if len(line) <= _LETTERS else line[: _LETTERS - 1] + "…" for line in lines)
    texts = (
        f'<text x="{left + 6}" y="{top + 15 * (place + 1)}">{escape(line)}</text>'
        for place, line in enumerate(shown)
    )
    return (
        f'<g><title>{escape("; ".join(lines))}</title><rect x="{left}" y="{top}" width="{_WIDTH}" '
        f'height="{_HEIGHT}" rx="4" fill="{fill}" stroke="#667"/>{"".join(texts)}</g>'
    )

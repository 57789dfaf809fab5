"""A model in LightGBM's text format, as an ensemble."""

import json
import re
from functools import partial

import numpy as np

from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.ensemble import TreeNode
from spark_hist_boost.trees.formats.portable import (
    LOGARITHMIC,
    Portable,
    Task,
    assembled,
    in_preorder,
)
from spark_hist_boost.trees.formats.to_lightgbm import (
    CATEGORICAL,
    DEFAULT_LEFT,
    NAN_IS_MISSING,
    ZERO_IS_MISSING,
)

_PLAIN = "regression", "regression_l1", "huber", "fair", "quantile", "mape"
_TASKS: dict[str, Task] = {
    "multiclass": "multiclass",
    "lambdarank": "ranking",
    "rank_xendcg": "ranking",
    **{name: name for name in LOGARITHMIC},
    **dict.fromkeys(_PLAIN, "regression"),
}

Fields = dict[str, list[str]]


def from_lightgbm(text: str) -> Portable:
    trees_text, rest = text.replace("\r\n", "\n").split("\nend of trees", 1)
    header, *trees = map(_fields, re.split(r"\n(?=Tree=)", trees_text))
    task, factor = _task(header.get("objective", ["custom"]))
    outputs, names = int(header["num_tree_per_iteration"][0]), header["feature_names"]
    if "average_output" in header:  # a random forest
        factor /= len(trees) // outputs
    nodes = [
        node
        for number, tree in enumerate(trees)
        for node in in_preorder(
            0 if int(tree["num_leaves"][0]) > 1 else ~0, partial(_node, tree, number, factor)
        )
    ]
    words: dict[int, dict] = {}
    for node in (node for node in nodes if node.categories is not None):
        words.setdefault(node.feature, {}).update((code, code) for code in node.categories or ())
    named = names != [f"Column_{slot}" for slot in range(len(names))]
    words |= _pandas_categories(rest)
    return assembled(nodes, np.zeros(outputs), words, task, names * named, len(names))


def _fields(block: str) -> Fields:
    lines = (line.partition("=") for line in block.split("\n"))
    return {name: values.split(" ") for name, _, values in lines}


def _task(objective: list[str]) -> tuple[Task, float]:
    """With the factor that turns its scores into ours."""
    if objective[0] == "binary":
        return "binary", float(objective[1].removeprefix("sigmoid:"))
    if objective[0] in _TASKS and "sqrt" not in objective:
        return _TASKS[objective[0]], 1.0
    raise InputError(
        f"LightGBM's objective '{' '.join(objective)}' cannot be read. These can: binary, "
        f"{', '.join(_TASKS)}."
    )


def _node(tree: Fields, number: int, factor: float, place: int) -> tuple[TreeNode, list[int]]:
    if tree.get("is_linear") == ["1"]:
        raise InputError("LightGBM's linear trees cannot be read.")
    kind, at = ("internal", place) if place >= 0 else ("leaf", ~place)
    value, cover, rows = (tree[f"{kind}_{name}"][at] or 0 for name in ("value", "weight", "count"))
    node = TreeNode(number, float(value) * factor, float(cover), int(rows))
    if place < 0:
        return node, []
    node = node._replace(feature=int(tree["split_feature"][at]), gain=float(tree["split_gain"][at]))
    children = [int(tree[f"{side}_child"][at]) for side in ("left", "right")]
    decision, threshold = int(tree["decision_type"][at]), float(tree["threshold"][at])
    if decision & CATEGORICAL:
        start, stop = map(int, tree["cat_boundaries"][int(threshold) :][:2])
        bits = np.array(tree["cat_threshold"][start:stop], "<u4").view(np.uint8)
        members = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
        return node._replace(categories=members.tolist()), children
    if decision & ZERO_IS_MISSING:
        raise InputError("A LightGBM model with zero_as_missing cannot be read.")
    missing_left = decision & DEFAULT_LEFT if decision & NAN_IS_MISSING else threshold >= 0
    return node._replace(threshold=threshold, missing_left=bool(missing_left)), children


def _pandas_categories(rest: str) -> dict[int, dict]:
    found = re.search(r"^pandas_categorical:(.*)", rest, re.MULTILINE)
    if not (lists := found and json.loads(found[1])):
        return {}
    listed = re.search(r"^\[categorical_feature: ([\d,]+)]", rest, re.MULTILINE)
    slots = sorted(map(int, listed[1].split(","))) if listed else []
    if len(slots) != len(lists):
        raise InputError(
            f"The model has the categories of {len(lists)} pandas columns but {len(slots)} "
            "categorical features, so it does not tell which are whose."
        )
    return {slot: dict(enumerate(words)) for slot, words in zip(slots, lists, strict=True)}

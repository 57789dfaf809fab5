"""An ensemble in LightGBM's text format."""

import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from spark_hist_boost.data.names import name_of
from spark_hist_boost.trees.ensemble import LEAF, TreeNode
from spark_hist_boost.trees.formats.portable import Portable

CATEGORICAL, DEFAULT_LEFT, ZERO_IS_MISSING, NAN_IS_MISSING = 1, 2, 4, 8  # in a `decision_type`
_OBJECTIVES = {
    "regression": "regression",
    "poisson": "poisson",
    "gamma": "gamma",
    "tweedie": "tweedie",
    "ranking": "lambdarank",
    "binary": "binary sigmoid:1",
    "multiclass": "multiclass num_class:{}",
}
_MOST_ROWS = 2**31 - 1


def to_lightgbm(model: Portable) -> str:
    outputs, slots = len(model.ensemble.initial_scores), range(model.width)
    header = {
        "version": "v4",
        "num_class": outputs,
        "num_tree_per_iteration": outputs,
        "label_index": 0,
        "max_feature_idx": model.width - 1,
        "objective": _OBJECTIVES[model.task].format(outputs),
        "feature_names": [re.sub(r"\s|^$", "_", name_of(slot, model.names)) for slot in slots],
        "feature_infos": ["none"] * model.width,
    }
    blocks = ["tree\n" + _block(header)]
    for number, (nodes, rights) in enumerate(model.trees()):
        blocks.append(_block({"Tree": number} | _fields(model, nodes, rights)))
    blocks.append("end of trees\n")
    if model.coded:
        listed = ",".join(map(str, model.coded))
        blocks.append(f"parameters:\n[categorical_feature: {listed}]\nend of parameters\n")
    mapping = json.dumps(list(model.coded.values()) or None)
    return "\n".join([*blocks, f"pandas_categorical:{mapping}\n"])


def _block(fields: dict[str, Any]) -> str:
    listed = {name: own if isinstance(own, list) else [own] for name, own in fields.items()}
    return "".join(f"{name}={' '.join(map(str, own))}\n" for name, own in listed.items())


def _fields(model: Portable, nodes: list[TreeNode], rights: list[int]) -> dict:
    splits = [place for place, node in enumerate(nodes) if node.feature != LEAF]
    leaves = [place for place, node in enumerate(nodes) if node.feature == LEAF]
    numbers = {p: n for n, p in enumerate(splits)} | {p: ~n for n, p in enumerate(leaves)}
    sets: list[list[int]] = []
    decisions = [
        _decision(model, nodes[p], numbers[p + 1], numbers[rights[p]], sets) for p in splits
    ]
    fields = {
        "num_leaves": len(leaves),
        "num_cat": len(sets),
        "split_feature": [nodes[place].feature for place in splits],
        "split_gain": [nodes[place].gain for place in splits],
        **{
            name: [decision[part] for decision in decisions]
            for part, name in enumerate(["threshold", "decision_type", "left_child", "right_child"])
        },
        **_statistics("leaf", (nodes[place] for place in leaves)),
        **_statistics("internal", (nodes[place] for place in splits)),
    }
    if sets:
        fields["cat_boundaries"] = np.cumsum([0, *map(len, sets)]).tolist()
        fields["cat_threshold"] = [word for own in sets for word in own]
    return fields | {"is_linear": 0, "shrinkage": 1}


def _decision(
    model: Portable, node: TreeNode, left: int, right: int, sets: list[list[int]]
) -> tuple[float | None, int, int, int]:
    """A threshold, a type and two children. A categorical split's set is added to `sets`."""
    if node.categories is None:
        return node.threshold, NAN_IS_MISSING | DEFAULT_LEFT * node.missing_left, left, right
    members = model.members(node)  # LightGBM sends them left
    bits = np.isin(np.arange(32 * (members.max(initial=0) // 32 + 1)), members)
    sets.append(np.packbits(bits, bitorder="little").view("<u4").tolist())
    children = (right, left) if node.missing_left else (left, right)
    return len(sets) - 1, NAN_IS_MISSING | CATEGORICAL, *children


def _statistics(kind: str, nodes: Iterable[TreeNode]) -> dict[str, list]:
    listed = list(nodes)
    return {
        f"{kind}_value": [node.value for node in listed],
        f"{kind}_weight": [node.cover for node in listed],
        f"{kind}_count": [min(node.rows, _MOST_ROWS) for node in listed],
    }

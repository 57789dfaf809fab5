"""An ensemble in LightGBM's text format.

LightGBM compares in float64 as we do, and takes an absent entry for 0, so the trees carry over as
they are. The lists of categories go in the last line, where its Python package looks for them.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from spark_hist_boost.trees.model.conventions import LIGHTGBM_ZERO, last_below
from spark_hist_boost.trees.model.ensemble import LEAF, TreeNode
from spark_hist_boost.trees.model.formats.export_input import (
    ExportInput,
    distinct_names,
    exported,
    refuse,
)
from spark_hist_boost.trees.model.formats.portable import Portable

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
_NOT_IN_NAMES = r'[ \x00-\x1f",:\[\]{}\\]|^$'  # `dump_model` writes them into JSON as they are


def to_lightgbm(model: Portable, accept: Sequence[str] = ()) -> str:
    inputs, outputs = ExportInput(model), len(model.ensemble.initial_scores)
    _check(inputs, accept)
    names = list(map(inputs.name_of, range(model.width)))
    header = {
        "version": "v4",
        "num_class": outputs,
        "num_tree_per_iteration": outputs,
        "label_index": 0,
        "max_feature_idx": model.width - 1,
        "objective": _OBJECTIVES[model.task].format(outputs),
        "feature_names": distinct_names(names, _NOT_IN_NAMES) if model.names else names,
        "feature_infos": ["none"] * model.width,
    }
    blocks = ["tree\n" + _block(header)]
    for number, (nodes, rights) in enumerate(model.trees()):
        blocks.append(_block({"Tree": number} | _fields(inputs, nodes, rights, accept)))
    blocks.append("end of trees\n")
    if inputs.categories:
        listed = ",".join(map(str, inputs.categories))
        blocks.append(f"parameters:\n[categorical_feature: {listed}]\nend of parameters\n")
    # Even an empty list matters: without one, LightGBM would read categories as the frame's codes.
    lists = [own.words + own.stand_ins for own in inputs.categories.values()]
    return "\n".join([*blocks, f"pandas_categorical:{json.dumps(lists)}\n"])


def _check(inputs: ExportInput, accept: Sequence[str]) -> None:
    if missing := inputs.model.ensemble.conventions.missing:
        fault = f"The model takes {missing:g} for a missing value, and LightGBM would need NaN."
        refuse("missing", accept, fault)
    signs = 0.0, last_below(np.float32(0))  # these thresholds only ask for a value's sign
    for slot, thresholds in inputs.thresholds.items():
        if ((np.abs(thresholds) < LIGHTGBM_ZERO) & ~np.isin(thresholds, signs)).any():
            name = inputs.name_of(slot)
            fault = f"The model parts values of '{name}' below 1e-35, which LightGBM reads as 0."
            refuse("precision", accept, fault)


def _block(fields: dict[str, Any]) -> str:
    listed = {name: own if isinstance(own, list) else [own] for name, own in fields.items()}
    return "".join(f"{name}={' '.join(map(str, own))}\n" for name, own in listed.items())


def _fields(
    inputs: ExportInput, nodes: list[TreeNode], rights: list[int], accept: Sequence[str]
) -> dict:
    splits = [place for place, node in enumerate(nodes) if node.feature != LEAF]
    leaves = [place for place, node in enumerate(nodes) if node.feature == LEAF]
    numbers = {p: n for n, p in enumerate(splits)} | {p: ~n for n, p in enumerate(leaves)}
    sets: list[list[int]] = []
    decisions = []
    for place in splits:
        node, children = nodes[place], (numbers[place + 1], numbers[rights[place]])
        if node.categories is None:
            decisions.append((*_numeric(inputs, node), *children))
            continue
        sets.append(_members(inputs, node, accept))
        children = children[::-1] if node.missing_left else children
        decisions.append((len(sets) - 1, NAN_IS_MISSING | CATEGORICAL, *children))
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


def _numeric(inputs: ExportInput, node: TreeNode) -> tuple[float, int]:
    """The threshold and the type of decision. Where zero is missing, NaN is too."""
    conventions = inputs.model.ensemble.conventions
    has_no_zeros = conventions.missing == 0 and node.tree < conventions.missing_trees
    missing = ZERO_IS_MISSING if has_no_zeros else NAN_IS_MISSING
    return float(exported(node.threshold)), missing | DEFAULT_LEFT * node.missing_left


def _members(inputs: ExportInput, node: TreeNode, accept: Sequence[str]) -> list[int]:
    """The bits of the codes that go left. All others go right, with the missing values."""
    categories = inputs.categories[node.feature]
    if categories.others_go_left(node) != node.missing_left:
        fault = (
            f"The model tells unknown codes of '{inputs.name_of(node.feature)}' from missing ones. "
            f"LightGBM can do so only for the codes from 0 to {categories.words[-1]}."
        )
        refuse("codes", accept, fault)
    bits = np.tile(categories.going_left(node) != node.missing_left, 1 + bool(categories.stand_ins))
    bits = np.trim_zeros(bits, "b")
    return (
        np.packbits(np.pad(bits, (0, 32 - len(bits) % 32)), bitorder="little").view("<u4").tolist()
    )


def _statistics(kind: str, nodes: Iterable[TreeNode]) -> dict[str, list]:
    listed = list(nodes)
    return {
        f"{kind}_value": [node.value for node in listed],
        f"{kind}_weight": [node.cover for node in listed],
        f"{kind}_count": [min(node.rows, _MOST_ROWS) for node in listed],
    }

"""A model in XGBoost's JSON format, as an ensemble."""

import json
from functools import partial
from itertools import pairwise
from typing import Any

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

_PLAIN = ["squarederror", "absoluteerror", "pseudohubererror", "quantileerror", "squaredlogerror"]
_TASKS: dict[str, Task] = {
    "binary:logistic": "binary",
    "multi:softprob": "multiclass",
    "multi:softmax": "multiclass",
    "count:poisson": "poisson",
    "reg:gamma": "gamma",
    "reg:tweedie": "tweedie",
    **{f"rank:{name}": "ranking" for name in ("ndcg", "pairwise", "map")},
    **{f"reg:{name}": "regression" for name in _PLAIN},
}
# XGBoost parts unknown codes from missing values, and we do not. So this many are made known.
_KNOWN_CODES = 4096

Json = dict[str, Any]


def from_xgboost(text: str | bytes) -> Portable:
    learner = json.loads(text)["learner"]
    sizes, task = learner["learner_model_param"], _task(learner)
    booster, outputs = learner["gradient_booster"]["model"], max(int(sizes["num_class"]), 1)
    listed = list(zip(booster["trees"], booster["tree_info"], strict=True))
    by_output = [[tree for tree, own in listed if own == output] for output in range(outputs)]
    trees = [tree for turn in zip(*by_output, strict=True) for tree in turn]
    nodes = [n for at, tree in enumerate(trees) for n in in_preorder(0, partial(_node, tree, at))]
    scores = np.broadcast_to(np.float32(json.loads(sizes["base_score"])), outputs).astype(float)
    if task == "binary":
        scores = np.log(scores / (1 - scores))
    elif task in LOGARITHMIC:
        scores = np.log(scores)
    words, names = _words(nodes, booster), learner.get("feature_names", [])
    return assembled(nodes, scores, words, task, names, int(sizes["num_feature"]))


def _task(learner: Json) -> Task:
    objective, booster = learner["objective"]["name"], learner["gradient_booster"]
    if objective not in _TASKS:
        raise InputError(
            f"XGBoost's objective '{objective}' cannot be read. These can: {', '.join(_TASKS)}."
        )
    if (
        booster["name"] != "gbtree"
        or booster.get("weight_drop")
        or booster["model"].get("weight_drop")
    ):
        raise InputError("Of XGBoost's boosters, only gbtree without dropout can be read.")
    leaves = (int(tree["tree_param"]["size_leaf_vector"]) for tree in booster["model"]["trees"])
    if max(int(learner["learner_model_param"].get("num_target", 1)), *leaves, 1) > 1:
        raise InputError("An XGBoost model with several targets or vector leaves cannot be read.")
    return _TASKS[objective]


def _node(tree: Json, number: int, at: int) -> tuple[TreeNode, list[int]]:
    """XGBoost counts no rows, and only its leaves have values with the step size applied."""
    condition = np.float32(tree["split_conditions"][at])
    node = TreeNode(number, 0.0, tree["sum_hessian"][at], 0)
    children = [tree["left_children"][at], tree["right_children"][at]]
    if children[0] < 0:
        return node._replace(value=float(condition)), []
    node = node._replace(feature=tree["split_indices"][at], gain=tree["loss_changes"][at])
    default_left = bool(tree["default_left"][at])
    if at not in tree.get("categories_nodes", ()):
        return node._replace(threshold=_threshold(condition), missing_left=default_left), children
    place = tree["categories_nodes"].index(at)
    members = tree["categories"][tree["categories_segments"][place] :][
        : tree["categories_sizes"][place]
    ]
    return node._replace(categories=members, missing_left=not default_left), children[::-1]


def _threshold(condition: np.float32) -> float:
    """The greatest float64 that rounds to a float32 below the condition."""
    with np.errstate(over="ignore"):
        middle = (float(np.nextafter(condition, np.float32(-np.inf))) + float(condition)) / 2
        return middle if np.float32(middle) < condition else float(np.nextafter(middle, -np.inf))


def _words(nodes: list[TreeNode], booster: Json) -> dict[int, dict]:
    largest: dict[int, int] = {}
    for node in (node for node in nodes if node.categories is not None):
        largest[node.feature] = max(largest.get(node.feature, 0), *node.categories or [0])
    words = {slot: list(range(max(_KNOWN_CODES, 2 * code))) for slot, code in largest.items()}
    for slot, encoding in enumerate(booster.get("cats", {}).get("enc", ())):
        if own := _decoded(encoding):
            words[slot] = own
    return {slot: dict(enumerate(own)) for slot, own in words.items()}


def _decoded(encoding: Json) -> list:
    if "offsets" not in encoding:
        return encoding["values"]
    spelt = bytes(byte % 256 for byte in encoding["values"])
    return [spelt[start:stop].decode() for start, stop in pairwise(encoding["offsets"])]

"""An ensemble in XGBoost's JSON format."""

import json
import warnings
from typing import Any

import numpy as np

from spark_hist_boost.data.names import name_of
from spark_hist_boost.data.runs import offsets_of
from spark_hist_boost.trees.ensemble import LEAF, TreeNode
from spark_hist_boost.trees.formats.portable import LOGARITHMIC, Portable

_OBJECTIVES = {
    "regression": "reg:squarederror",
    "poisson": "count:poisson",
    "gamma": "reg:gamma",
    "tweedie": "reg:tweedie",
    "ranking": "rank:ndcg",
    "binary": "binary:logistic",
    "multiclass": "multi:softprob",
}
_AT_NO_SCORE = {"binary": "0.5", **dict.fromkeys(LOGARITHMIC, "1")}
_NO_PARENT = 2**31 - 1
_INT64_ARRAY = 15  # among the kinds of XGBoost's JSON values


def to_xgboost(model: Portable) -> str:
    _warn_of_merged_thresholds(model)
    outputs, categorical = (
        len(model.ensemble.initial_scores),
        {*model.ensemble.vocabularies, *model.coded},
    )
    trees = [_tree(model, number, *tree) for number, tree in enumerate(model.trees())]
    booster = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "tree_info": [number % outputs for number in range(len(trees))],
        "trees": trees,
    }
    classes = {"num_class": str(outputs if model.task == "multiclass" else 0)}
    sizes = {"num_feature": str(model.width), "num_target": "1"}
    learner = {
        "attributes": {},
        "feature_names": model.names,
        "feature_types": [
            "c" if slot in categorical else "float"
            for slot in range(model.width * bool(categorical))
        ],
        "gradient_booster": {"name": "gbtree", "model": booster | _encoding(model)},
        "learner_model_param": {"base_score": _AT_NO_SCORE.get(model.task, "0")} | classes | sizes,
        "objective": {
            "name": _OBJECTIVES[model.task],
            "reg_loss_param": {"scale_pos_weight": "1"},
            "poisson_regression_param": {},
            "tweedie_regression_param": {},
            "lambdarank_param": {},
            "softmax_multiclass_param": classes,
        },
    }
    return json.dumps({"learner": learner, "version": [3, 1, 0]})


def _conditions(thresholds: np.ndarray) -> np.ndarray:
    """A float32 is below its condition just if it is at most the threshold."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(np.float32)
        return np.where(nearest > thresholds, nearest, np.nextafter(nearest, np.float32(np.inf)))


def _warn_of_merged_thresholds(model: Portable) -> None:
    pairs = np.column_stack([model.ensemble.column(name) for name in ("feature", "threshold")])
    slots, thresholds = np.unique(pairs[~np.isnan(pairs[:, 1])], axis=0).T
    conditions = _conditions(thresholds)
    merged = (slots[1:] == slots[:-1]) & (conditions[1:] == conditions[:-1])
    if names := [name_of(int(slot), model.names) for slot in np.unique(slots[1:][merged])]:
        warnings.warn(
            f"XGBoost compares in float32, which merges some thresholds of {', '.join(names)}. "
            "Values between them will get other scores.",
            stacklevel=4,
        )


def _tree(model: Portable, number: int, nodes: list[TreeNode], rights: list[int]) -> dict[str, Any]:
    """Level by level, since a right child must follow its sibling."""
    order, parents, lefts = [0], [_NO_PARENT], []
    for at, place in enumerate(order):
        node = nodes[place]
        lefts.append(-1 if node.feature == LEAF else len(order))
        if node.feature != LEAF:  # a set's members go right
            swapped = node.categories is not None and not node.missing_left
            order += [rights[place], place + 1] if swapped else [place + 1, rights[place]]
            parents += [at, at]
    nodes = [nodes[place] for place in order]
    conditions = _conditions(np.array([node.threshold or 0.0 for node in nodes])).tolist()
    sizes = {
        "num_feature": model.width,
        "num_nodes": len(nodes),
        "num_deleted": 0,
        "size_leaf_vector": 1,
    }
    return {
        "id": number,
        "tree_param": {name: str(size) for name, size in sizes.items()},
        "parents": parents,
        "left_children": lefts,
        "right_children": [left + (left > 0) for left in lefts],
        "split_indices": [max(node.feature, 0) for node in nodes],
        "split_conditions": [
            n.value if n.feature == LEAF else c for n, c in zip(nodes, conditions, strict=True)
        ],
        "default_left": [int(node.missing_left or node.categories is not None) for node in nodes],
        "base_weights": [node.value for node in nodes],
        "loss_changes": [node.gain for node in nodes],
        "sum_hessian": [node.cover for node in nodes],
        **_sets(model, nodes),
    }


def _sets(model: Portable, nodes: list[TreeNode]) -> dict[str, list]:
    sets = {at: model.members(n).tolist() for at, n in enumerate(nodes) if n.categories is not None}
    sizes = list(map(len, sets.values()))
    return {
        "split_type": [int(at in sets) for at in range(len(nodes))],
        "categories": [code for members in sets.values() for code in members],
        "categories_nodes": list(sets),
        "categories_segments": offsets_of(np.array(sizes, int))[:-1].tolist(),
        "categories_sizes": sizes,
    }


def _encoding(model: Portable) -> dict[str, Any]:
    """What the codes stand for. XGBoost reads it from version 3.1."""
    if not any(model.coded.values()):
        return {}
    lists = [model.coded.get(slot, []) for slot in range(model.width)]
    encodings, orders = zip(*map(_encoded, lists), strict=True)
    segments = offsets_of(np.array(list(map(len, lists)))).tolist()
    ranked = [place for order in orders for place in order]
    return {"cats": {"enc": encodings, "feature_segments": segments, "sorted_idx": ranked}}


def _encoded(words: list) -> tuple[dict[str, Any], list[int]]:
    """With the order in which XGBoost searches them: strings go by their signed bytes."""
    if not words:
        return {"offsets": [], "values": []}, []
    if not isinstance(words[0], str):
        return {"type": _INT64_ARRAY, "values": words}, list(range(len(words)))
    spelt = [np.frombuffer(word.encode(), np.int8).tolist() for word in words]
    offsets = offsets_of(np.array(list(map(len, spelt)))).tolist()
    encoding = {"offsets": offsets, "values": [byte for word in spelt for byte in word]}
    return encoding, sorted(range(len(words)), key=spelt.__getitem__)

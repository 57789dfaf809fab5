"""Reading XGBoost's JSON format. `xgboost_export.py` says how XGBoost reads a value.

What its codes stand for depends on the version. Before 3.1 the file does not say, and before 3.4 it
lacks the ends of categories that are not ASCII. The user's `frame` then tells.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from spark_hist_boost.data.features import name_of
from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.model.ensemble import (
    LOST,
    OTHER,
    XGBOOST,
    Conventions,
    TreeNode,
    last_below,
)
from spark_hist_boost.trees.model.formats.export_input import (
    as_xgboost_cuts,
)
from spark_hist_boost.trees.model.formats.portable import (
    LOGARITHMIC,
    PASS_FRAME,
    SURVIVAL,
    CodeBook,
    Portable,
    Task,
    assemble,
    categories_of,
    checked_missing,
    in_preorder,
    kept_iterations,
    parsing,
    training_columns,
)
from spark_hist_boost.trees.model.formats.xgboost_export import CATEGORY_COUNTS, DISTRIBUTION, SCALE

_PLAIN = ["squarederror", "absoluteerror", "pseudohubererror", "quantileerror", "squaredlogerror"]
_TASKS: dict[str, Task] = {
    "binary:logistic": "binary",
    "multi:softprob": "multiclass",
    "multi:softmax": "multiclass",
    "count:poisson": "poisson",
    "reg:gamma": "gamma",
    "reg:tweedie": "tweedie",
    **{f"survival:{task}": task for task in SURVIVAL},
    **{f"rank:{name}": "ranking" for name in ("ndcg", "pairwise", "map")},
    **{f"reg:{name}": "regression" for name in _PLAIN},
}
_SAVES_CATEGORIES, _SAVES_THEM_WHOLE = [3, 1], [3, 4]  # versions
_Json = dict[str, Any]


@parsing("XGBoost's JSON")
def from_xgboost(
    model: Any, iterations: int | None = None, frame: Any = None, missing: float | None = None
) -> Portable:
    """Read a `Booster`, an `XGBModel`, a model of `xgboost.spark`, or their JSON.

    The objects are known by their members. `iterations` and `missing` default to what the object
    knows, and then to what the file's attributes say, as in `XGBModel`.
    """
    if missing is None:
        is_of_spark = hasattr(model, "getOrDefault") and hasattr(model, "get_booster")
        missing = model.getOrDefault("missing") if is_of_spark else getattr(model, "missing", None)
    missing = None if missing is None else checked_missing(missing)
    if iterations is None and hasattr(model, "num_boosted_rounds"):
        iterations = model.num_boosted_rounds() or None  # A Booster ignores its best_iteration.
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    document = json.loads(booster.save_raw("json") if hasattr(booster, "save_raw") else booster)
    return _read_document(document, iterations, frame, missing)


def _read_document(
    document: _Json, iterations: int | None, frame: Any, missing: float | None
) -> Portable:
    learner = document["learner"]
    sizes, task = learner["learner_model_param"], _read_task(learner)
    outputs = max(int(sizes["num_class"]), int(sizes.get("num_target", 1)), 1)
    width = int(sizes["num_feature"])
    trees = _read_trees(learner, outputs, iterations)
    nodes: list[TreeNode] = []
    for number, tree in enumerate(trees):
        nodes += in_preorder(0, partial(_read_node, tree, number))
    scores = np.broadcast_to(np.float32(json.loads(sizes["base_score"])), outputs).astype(float)
    if task == "binary":
        scores = np.log(scores / (1 - scores))
    elif task in (*LOGARITHMIC, *SURVIVAL):
        scores = np.log(scores)
    names = learner.get("feature_names", [])
    given = None if frame is None else categories_of(training_columns(frame, names, width))
    split = {node.feature for node in nodes if node.categories is not None}
    lists, aliases = _read_lists(document, given, split, {node.feature for node in nodes})
    missing = _saved_missing(learner) if missing is None else missing
    marker = None if np.isnan(missing) else float(np.float32(missing)) + 0.0
    cut_words = {slot: lists[slot][-1] for slot in aliases}
    missing_trees = 0 if marker is None else len(trees)
    code_slots = sorted(split - lists.keys())
    conventions = Conventions(XGBOOST, marker, missing_trees, code_slots, aliases, cut_words)
    model = assemble(nodes, scores, _code_book(nodes, lists), conventions, task, names, width)
    return replace(model, scale=_read_scale(learner)) if task == "aft" else model


def _read_scale(learner: _Json) -> float:
    errors = learner["objective"]["aft_loss_param"]
    if errors[DISTRIBUTION] != "normal":
        raise InputError(f"{DISTRIBUTION} must be 'normal', not '{errors[DISTRIBUTION]}'.")
    return float(errors[SCALE])


def _read_task(learner: _Json) -> Task:
    objective, booster = learner["objective"]["name"], learner["gradient_booster"]
    if objective not in _TASKS:
        raise InputError(
            f"XGBoost's objective '{objective}' cannot be read. These can: {', '.join(_TASKS)}."
        )
    is_gbtree = booster["name"] == "gbtree"
    if not is_gbtree or booster.get("weight_drop") or booster["model"].get("weight_drop"):
        raise InputError("Of XGBoost's boosters, only gbtree without dropout can be read.")
    leaves = (int(tree["tree_param"]["size_leaf_vector"]) for tree in booster["model"]["trees"])
    if max(leaves, default=1) > 1:
        raise InputError("An XGBoost model with vector leaves cannot be read.")
    has_targets = int(learner["learner_model_param"].get("num_target", 1)) > 1
    if has_targets and objective == "reg:quantileerror":
        # The file does not say whether they get sorted.
        raise InputError("An XGBoost model with several quantiles cannot be read.")
    return _TASKS[objective]


def _read_trees(learner: _Json, outputs: int, iterations: int | None) -> list[_Json]:
    """Return the trees with the outputs in turn. A forest's iteration has several for each."""
    booster = learner["gradient_booster"]["model"]
    listed = list(zip(booster["trees"], booster["tree_info"], strict=True))
    step = outputs * int(booster["gbtree_model_param"].get("num_parallel_tree", 1))
    starts = booster.get("iteration_indptr") or range(0, len(listed) + 1, step)
    if iterations is None and "best_iteration" in learner["attributes"]:
        iterations = min(int(learner["attributes"]["best_iteration"]) + 1, len(starts) - 1)
    listed = listed[: starts[kept_iterations(iterations, len(starts) - 1)]]
    by_output = [[tree for tree, group in listed if group == output] for output in range(outputs)]
    return [tree for turn in zip(*by_output, strict=True) for tree in turn]


def _saved_missing(learner: _Json) -> float:
    """Return `missing` from our export's attribute, or from `XGBModel`'s before version 2."""
    attributes = learner["attributes"]
    of_estimator = json.loads(attributes.get("scikit_learn", "{}"))
    saved = attributes.get("missing", of_estimator.get("missing"))
    return np.nan if saved is None else float(saved)


def _read_node(tree: _Json, number: int, at: int) -> tuple[TreeNode, list[int]]:
    """Read a node. XGBoost counts no rows, and applies the step size only to leaves' values."""
    condition = np.float32(tree["split_conditions"][at])
    node = TreeNode(number, 0.0, tree["sum_hessian"][at], 0)
    children = [tree["left_children"][at], tree["right_children"][at]]
    if children[0] < 0:
        return node._replace(value=float(condition)), []
    node = node._replace(feature=tree["split_indices"][at], gain=tree["loss_changes"][at])
    default_left = bool(tree["default_left"][at])
    swapped = node._replace(missing_left=not default_left)
    if at in tree.get("categories_nodes", ()):
        index = tree["categories_nodes"].index(at)
        start, size = tree["categories_segments"][index], tree["categories_sizes"][index]
        return swapped._replace(categories=tree["categories"][start : start + size]), children[::-1]
    if condition == -np.inf:  # No value is below it.
        return swapped._replace(threshold=np.inf), children[::-1]
    return node._replace(threshold=last_below(condition), missing_left=default_left), children


def _code_book(nodes: list[TreeNode], lists: dict[int, list]) -> CodeBook:
    """Return what the codes stand for. Where the file has no list, they stand for themselves."""
    words: CodeBook = {slot: dict(enumerate(listed)) for slot, listed in lists.items()}
    for node in (n for n in nodes if n.categories is not None and n.feature not in lists):
        codes = [OTHER, *(node.categories or ())]
        words.setdefault(node.feature, {}).update(zip(codes, codes, strict=True))
    return words


def _read_lists(
    document: _Json, given: dict[int, list] | None, split: set[int], used: set[int]
) -> tuple[dict[int, list], dict[int, dict[str, str]]]:
    """Return each slot's list of categories, and `Conventions.aliases` where one is in doubt.

    `given` has the lists of the user's frame. The trees split on the slots `used`, and by sets on
    the slots `split`.
    """
    learner = document["learner"]
    names, version = learner.get("feature_names", []), document["version"]
    encodings = learner["gradient_booster"]["model"].get("cats", {}).get("enc")
    counts = json.loads(learner["attributes"].get(CATEGORY_COUNTS, "null"))
    if not encodings:
        is_of_frame = names and "q" not in learner["feature_types"]
        if split and given is None and version < _SAVES_CATEGORIES and is_of_frame:
            raise InputError(f"Before version 3.1, XGBoost saved no categories. {PASS_FRAME}")
        return given or {}, {}
    lists, aliases = {}, {}
    for slot, encoding in enumerate(encodings):
        name, from_frame = name_of(slot, names), (given or {}).get(slot)
        if "offsets" not in encoding:
            lists[slot] = encoding["values"][: counts and counts[str(slot)]]
        elif cuts := list(_cuts(encoding))[: counts and counts.get(str(slot))]:
            if from_frame is not None and not counts:
                lists[slot] = _checked_categories(name, from_frame, cuts)
            elif (whole := _decoded(cuts)) and (counts or _is_whole(whole, version)):
                lists[slot] = whole
            elif slot in used:
                lists[slot], aliases[slot] = _repaired_categories(name, cuts, whole)
            else:
                lists[slot] = [LOST]  # The feature is a string, and no tree asks which.
    return lists, aliases


def _cuts(encoding: _Json) -> Iterator[bytes]:
    spelt = bytes(byte % 256 for byte in encoding["values"])
    return (spelt[start:stop] for start, stop in pairwise(encoding["offsets"]))


def _decoded(cuts: list[bytes]) -> list[str] | None:
    with suppress(UnicodeDecodeError):
        return [cut.decode() for cut in cuts]
    return None


def _is_whole(words: list[str], version: list[int]) -> bool:
    return version >= _SAVES_THEM_WHOLE or "".join(words).isascii()


def _checked_categories(name: str, words: list, cuts: list[bytes]) -> list[str]:
    """Return the frame's categories if XGBoost would have saved them as these cuts."""
    are_text = all(isinstance(word, str) for word in words)
    if are_text and cuts in (as_xgboost_cuts(words), [word.encode() for word in words]):
        return words
    raise InputError(f"The categories of '{name}' in frame are not those of training, in order.")


def _repaired_categories(
    name: str, cuts: list[bytes], whole: list[str] | None
) -> tuple[list[str], dict[str, str]]:
    """Undo `as_xgboost_cuts`, and return the categories and aliases. The last one lacks its end.

    The same versions save Arrow's categories whole, and the file does not tell which it has. So if
    the cuts are `whole` strings too, those are kept as other spellings.
    """
    text = b"".join(cuts).decode(errors="ignore")
    offsets = np.cumsum([0, *map(len, cuts)]).tolist()
    words = [text[start:stop].ljust(stop - start, LOST) for start, stop in pairwise(offsets)]
    aliases = {cut: word for cut, word in zip(whole or (), words, strict=False) if cut != word}
    if len(text) <= offsets[-2] or not aliases.keys().isdisjoint(words):
        raise InputError(
            f"Before version 3.4, XGBoost lost some categories that are not ASCII, as in '{name}'. "
            + PASS_FRAME
        )
    return words, aliases

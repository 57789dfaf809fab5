"""A model in XGBoost's JSON format, as an ensemble.

XGBoost rounds a value to float32, and sends it left if it is below the condition. A category goes
right if it is in the split's set. From version 3.1 the file also has what the codes stand for.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from spark_hist_boost.data.names import name_of
from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.model.conventions import LOST, OTHER, XGBOOST, Conventions, last_below
from spark_hist_boost.trees.model.ensemble import TreeNode
from spark_hist_boost.trees.model.formats.export_input import as_xgboost_cuts
from spark_hist_boost.trees.model.formats.portable import (
    LOGARITHMIC,
    PASS_FRAME,
    Portable,
    Task,
    Words,
    assembled,
    categories_of,
    in_preorder,
    kept_iterations,
    training_columns,
)
from spark_hist_boost.trees.model.formats.to_xgboost import CATEGORY_COUNTS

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
_SAVES_CATEGORIES, _SAVES_THEM_WHOLE = [3, 1], [3, 4]  # versions

Json = dict[str, Any]


def from_xgboost(
    text: str | bytes,
    iterations: int | None = None,
    frame: Any = None,
    missing: float | None = None,
) -> Portable:
    """`iterations` and `missing` default to what the file's attributes say, as in `XGBModel`."""
    document = json.loads(text)
    learner = document["learner"]
    sizes, task = learner["learner_model_param"], _task(learner)
    outputs, width = max(int(sizes["num_class"]), 1), int(sizes["num_feature"])
    trees = _trees(learner, outputs, iterations)
    nodes = [n for at, tree in enumerate(trees) for n in in_preorder(0, partial(_node, tree, at))]
    scores = np.broadcast_to(np.float32(json.loads(sizes["base_score"])), outputs).astype(float)
    if task == "binary":
        scores = np.log(scores / (1 - scores))
    elif task in LOGARITHMIC:
        scores = np.log(scores)
    names = learner.get("feature_names", [])
    given = None if frame is None else categories_of(training_columns(frame, names, width))
    split = {node.feature for node in nodes if node.categories is not None}
    lists, aliases = _lists(document, given, split, {node.feature for node in nodes})
    missing = _saved_missing(learner) if missing is None else missing
    marker = None if np.isnan(missing) else float(np.float32(missing)) + 0.0
    words = _words(nodes, lists)
    cut_words = {slot: lists[slot][-1] for slot in aliases}
    marked, bare = len(trees) * (marker is not None), sorted(split - lists.keys())
    conventions = Conventions(XGBOOST, marker, marked, bare, aliases, cut_words)
    return assembled(nodes, scores, words, conventions, task, names, width)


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


def _trees(learner: Json, outputs: int, iterations: int | None) -> list[Json]:
    """Taking turns by output. An iteration of a forest has several trees for each."""
    booster = learner["gradient_booster"]["model"]
    listed = list(zip(booster["trees"], booster["tree_info"], strict=True))
    step = outputs * int(booster["gbtree_model_param"].get("num_parallel_tree", 1))
    starts = booster.get("iteration_indptr") or range(0, len(listed) + 1, step)
    if iterations is None and "best_iteration" in learner["attributes"]:
        iterations = min(int(learner["attributes"]["best_iteration"]) + 1, len(starts) - 1)
    listed = listed[: starts[kept_iterations(iterations, len(starts) - 1)]]
    by_output = [[tree for tree, own in listed if own == output] for output in range(outputs)]
    return [tree for turn in zip(*by_output, strict=True) for tree in turn]


def _saved_missing(learner: Json) -> float:
    """Our export has it as an attribute, and `XGBModel` had it among its own before version 2."""
    attributes = learner["attributes"]
    saved = attributes.get(
        "missing", json.loads(attributes.get("scikit_learn", "{}")).get("missing")
    )
    return np.nan if saved is None else float(saved)


def _node(tree: Json, number: int, at: int) -> tuple[TreeNode, list[int]]:
    """XGBoost counts no rows, and only its leaves have values with the step size applied."""
    condition = np.float32(tree["split_conditions"][at])
    node = TreeNode(number, 0.0, tree["sum_hessian"][at], 0)
    children = [tree["left_children"][at], tree["right_children"][at]]
    if children[0] < 0:
        return node._replace(value=float(condition)), []
    node = node._replace(feature=tree["split_indices"][at], gain=tree["loss_changes"][at])
    default_left = bool(tree["default_left"][at])
    swapped = node._replace(missing_left=not default_left)
    if at in tree.get("categories_nodes", ()):
        place = tree["categories_nodes"].index(at)
        start, size = tree["categories_segments"][place], tree["categories_sizes"][place]
        return swapped._replace(categories=tree["categories"][start : start + size]), children[::-1]
    if condition == -np.inf:  # no value is below it
        return swapped._replace(threshold=np.inf), children[::-1]
    return node._replace(threshold=last_below(condition), missing_left=default_left), children


def _words(nodes: list[TreeNode], lists: dict[int, list]) -> Words:
    """Where the file has no list, the codes are the categories."""
    words: Words = {slot: dict(enumerate(own)) for slot, own in lists.items()}
    for node in (n for n in nodes if n.categories is not None and n.feature not in lists):
        codes = [OTHER, *(node.categories or ())]
        words.setdefault(node.feature, {}).update(zip(codes, codes, strict=True))
    return words


def _lists(
    document: Json, given: dict[int, list] | None, split: set[int], used: set[int]
) -> tuple[dict[int, list], dict[int, dict[str, str]]]:
    """By slot, what the codes stand for. Where that is in doubt, also `Conventions.aliases`.

    `given` is from the user's frame. The trees split the slots `used`, and `split` by sets.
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
        name, own = name_of(slot, names), (given or {}).get(slot)
        if "offsets" not in encoding:
            lists[slot] = encoding["values"][: counts and counts[str(slot)]]
        elif cuts := list(_cuts(encoding))[: counts and counts.get(str(slot))]:
            if own is not None and not counts:
                lists[slot] = _checked(name, own, cuts)
            elif (whole := _decoded(cuts)) and (counts or _is_whole(whole, version)):
                lists[slot] = whole
            elif slot in used:
                lists[slot], aliases[slot] = _repaired(name, cuts, whole)
            else:
                lists[slot] = [LOST]  # it is a string, and no tree asks which
    return lists, aliases


def _cuts(encoding: Json) -> Iterator[bytes]:
    spelt = bytes(byte % 256 for byte in encoding["values"])
    return (spelt[start:stop] for start, stop in pairwise(encoding["offsets"]))


def _decoded(cuts: list[bytes]) -> list[str] | None:
    with suppress(UnicodeDecodeError):
        return [cut.decode() for cut in cuts]
    return None


def _is_whole(words: list[str], version: list[int]) -> bool:
    return version >= _SAVES_THEM_WHOLE or "".join(words).isascii()


def _checked(name: str, words: list, cuts: list[bytes]) -> list[str]:
    if all(isinstance(word, str) for word in words) and cuts in (
        as_xgboost_cuts(words),
        [word.encode() for word in words],
    ):
        return words
    raise InputError(f"The categories of '{name}' in frame are not those of training, in order.")


def _repaired(
    name: str, cuts: list[bytes], whole: list[str] | None
) -> tuple[list[str], dict[str, str]]:
    """The categories that `as_xgboost_cuts` made these of. The last one lacks its end.

    The same versions save Arrow's categories whole, and the file does not tell which it has. So if
    the cuts are `whole` strings too, those are kept as other spellings.
    """
    text = b"".join(cuts).decode(errors="ignore")
    offsets = np.cumsum([0, *map(len, cuts)]).tolist()
    words = [text[start:stop].ljust(stop - start, LOST) for start, stop in pairwise(offsets)]
    aliases = {own: word for own, word in zip(whole or (), words, strict=False) if own != word}
    if len(text) <= offsets[-2] or not aliases.keys().isdisjoint(words):
        raise InputError(
            f"Before version 3.4, XGBoost lost some categories that are not ASCII, as in '{name}'. "
            + PASS_FRAME
        )
    return words, aliases

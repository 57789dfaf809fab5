"""Writing and reading XGBoost's JSON format.

XGBoost rounds a value to float32, and sends it left if it is below the condition. A category goes
right if it is in the split's set. NaN, an absent entry and the number `missing` are all the same
missing value there, so an export sends that the way of NaN, or else the way of one number.

From version 3.1 the file lists what the codes stand for, and XGBoost looks a pandas column's
categories up in those lists. An export adds entries that make up for two faults in that search;
see `_Entries`.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.features import name_of
from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.model.ensemble import (
    LEAF,
    LOST,
    OTHER,
    XGBOOST,
    Conventions,
    TreeNode,
    last_below,
)
from spark_hist_boost.trees.model.formats.export_input import (
    Categories,
    ExportInput,
    as_xgboost_cuts,
    float32_conditions,
    float32_ranges,
    refuse,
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

# This attribute of our exports says how many entries of each slot's list are real categories.
_CATEGORY_COUNTS = "spark_hist_boost_categories"
_OBJECTIVES = {
    "regression": "reg:squarederror",
    "poisson": "count:poisson",
    "gamma": "reg:gamma",
    "tweedie": "reg:tweedie",
    "ranking": "rank:ndcg",
    "binary": "binary:logistic",
    "multiclass": "multi:softprob",
    "aft": "survival:aft",
    "cox": "survival:cox",
}
_NEUTRAL_BASE_SCORES = {"binary": "0.5", **dict.fromkeys([*LOGARITHMIC, *SURVIVAL], "1")}
_DISTRIBUTION, _SCALE = "aft_loss_distribution", "aft_loss_distribution_scale"
_NO_PARENT = 2**31 - 1
_INT64_ARRAY = 15  # among the kinds of XGBoost's JSON values
_LAST = b"\x7f" * 2  # XGBoost orders strings by their signed bytes.
_MAX_CUTS = 2000
_MIN_STEPS = 1000  # float32 steps across the thresholds of a feature that float32 rounds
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


def to_xgboost(model: Portable, accept: Sequence[str] = (), missing: float | None = None) -> str:
    """Return the model's JSON, which scores XGBoost's missing values as the value `missing`."""
    inputs, outputs = ExportInput(model), len(model.ensemble.initial_scores)
    if missing is None:
        _check_default_missing(inputs)
    missing = inputs.default_missing if missing is None else checked_missing(missing)
    _check_precision(inputs, accept)
    writer = _Writer(inputs, missing)
    trees = [writer.tree(number, *tree) for number, tree in enumerate(model.trees())]
    booster = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "tree_info": [number % outputs for number in range(len(trees))],
        "trees": trees,
    }
    classes = {"num_class": str(outputs if model.task == "multiclass" else 0)}
    sizes = {"num_feature": str(model.width), "num_target": str(model.targets)}
    base_score = {"base_score": _NEUTRAL_BASE_SCORES.get(model.task, "0")}
    attributes = {} if np.isnan(missing) else {"missing": repr(missing)}
    types = []
    if categories := inputs.categories:
        types = ["c" if slot in categories else "float" for slot in range(model.width)]
        booster["cats"] = writer.encoding()
        attributes[_CATEGORY_COUNTS] = json.dumps({s: len(c.words) for s, c in categories.items()})
    learner = {
        "attributes": attributes,
        "feature_names": inputs.names,
        "feature_types": types,
        "gradient_booster": {"name": "gbtree", "model": booster},
        "learner_model_param": base_score | classes | sizes,
        "objective": {
            "name": _OBJECTIVES[model.task],
            "reg_loss_param": {"scale_pos_weight": "1"},
            "poisson_regression_param": {},
            "tweedie_regression_param": {},
            "lambdarank_param": {},
            "aft_loss_param": {_DISTRIBUTION: "normal", _SCALE: repr(model.scale)},
            "softmax_multiclass_param": classes,
        },
    }
    # XGBoost does not decode JSON's escapes of characters.
    return json.dumps({"learner": learner, "version": [3, 1, 0]}, ensure_ascii=False)


def _check_default_missing(inputs: ExportInput) -> None:
    """Raise if no value of `missing` suits all rows like those of training."""
    if (marker := inputs.model.ensemble.conventions.missing) is not None:
        raise InputError(
            f"The model takes {marker:g} for a missing value, which XGBoost's file cannot say. "
            f"Export it with missing={marker}, and give XGBoost the same."
        )
    if inputs.is_sparse and inputs.model.has_missing and inputs.slots_parting_nan_from(0.0):
        raise InputError(
            "The model was trained on many zeros and on NaN, and XGBoost cannot tell an absent "
            "entry from NaN. Pass missing=float('nan') if it will score dense rows, or "
            "missing=0.0 for sparse ones, where NaN will then count as 0."
        )


def _check_precision(inputs: ExportInput, accept: Sequence[str]) -> None:
    """Refuse thresholds that float32 merges, or that part close whole numbers which it merges."""
    for slot, thresholds in inputs.thresholds.items():
        firsts, lasts = float32_ranges(thresholds)
        # Between 0.15 and the float64 after it, which imports have, lies no value to get wrong.
        with np.errstate(invalid="ignore", over="ignore"):
            are_apart = ~(np.diff(thresholds) <= 4 * np.abs(np.spacing(thresholds[1:])))
            finite = thresholds[np.isfinite(thresholds)]
            steps = np.abs(np.spacing(finite.astype(np.float32)))
        is_coarse = (steps > 1) & (finite % 1 == 0.5)
        is_narrow = is_coarse.any() and np.ptp(finite) < _MIN_STEPS * steps[is_coarse].max()
        if is_narrow or ((firsts > lasts) & np.r_[True, are_apart, True]).any():
            fault = (
                f"XGBoost compares in float32, which merges values of '{inputs.name_of(slot)}' "
                "that the model tells apart. toLightGBM keeps them."
            )
            refuse("precision", accept, fault)


class _Entries(NamedTuple):
    """One slot's list in the file. The categories come first, so their codes stay.

    Before version 3.4, XGBoost looks a pandas column's strings up by `as_xgboost_cuts`. So those
    cuts are listed too, and go the way of the categories that they come from.

    Before version 3.3, it takes a category that is not listed for the next one that is. So just
    before each entry lies a *guard*, which goes the way of unknown categories.
    """

    values: list  # of bytes, or of whole numbers
    codes: np.ndarray  # for the entries before the guards, the category that each stands for

    @classmethod
    def of(cls, categories: Categories) -> "_Entries":
        words: list = categories.stand_ins or categories.words
        if isinstance(words[0], str):
            codes: dict[Any, int] = {word.encode(): code for code, word in enumerate(words)}
            for code, cut in [*enumerate(as_xgboost_cuts(words)), *_cuts_of_other_lists(words)]:
                codes.setdefault(cut, code)
            guards: list = list(map(_just_before, codes))
            # An unlisted cut should be refused, and XGBoost refuses only what follows all entries.
            if len(codes) == len(words):
                guards.append(_LAST)
        else:
            codes = {word: code for code, word in enumerate(words)}
            guards = [*(word - 1 for word in words), 2**63 - 1]
        return cls(list(dict.fromkeys([*codes, *guards])), np.array(list(codes.values())))

    def encoding(self) -> tuple[dict[str, Any], list[int]]:
        """Return the entries as the file has them, and the order in which XGBoost searches."""
        keys, encoding = self.values, {"type": _INT64_ARRAY, "values": self.values}
        if isinstance(self.values[0], bytes):
            keys = [np.frombuffer(value, np.int8).tolist() for value in self.values]
            offsets = offsets_of(np.array(list(map(len, keys)))).tolist()
            encoding = {"offsets": offsets, "values": [byte for key in keys for byte in key]}
        return encoding, sorted(range(len(keys)), key=keys.__getitem__)


def _just_before(spelt: bytes) -> bytes:
    if spelt[-1:] in (b"", b"\x80"):
        return spelt[:-1]
    return spelt[:-1] + bytes([(spelt[-1] - 1) % 256]) + _LAST


def _cuts_of_other_lists(words: list[str]) -> Iterator[tuple[int, bytes]]:
    """Yield the codes and cuts of frames that list the categories otherwise, if there are few.

    The first pass finds those of sublists, and each further one lets another word be out of order.
    """
    found: dict[bytes, set[int]] = {}
    leftovers = {b""}  # the bytes that earlier words may have pushed into the next cut
    longest, before = sum(len(word.encode()) - len(word) for word in words), 0
    while before < len(leftovers):
        before = len(leftovers)
        for code, word in enumerate(words):
            for spelt in [leftover + word.encode() for leftover in leftovers]:
                if len(spelt) - len(word) <= longest:
                    found.setdefault(spelt[: len(word)], set()).add(code)
                    leftovers.add(spelt[len(word) :])
            if len(found) + len(leftovers) > len(words) + _MAX_CUTS:
                return
        yield from sorted((min(codes), cut) for cut, codes in found.items() if len(codes) == 1)


@dataclass(frozen=True)
class _Writer:
    """Writes the trees and the lists of categories, for one value of `missing`."""

    inputs: ExportInput
    missing: float

    @cached_property
    def entries(self) -> dict[int, _Entries]:
        return {slot: _Entries.of(listed) for slot, listed in self.inputs.categories.items()}

    def encoding(self) -> dict[str, Any]:
        found = {slot: entries.encoding() for slot, entries in self.entries.items()}
        numeric: tuple[dict, list] = {"offsets": [], "values": []}, []
        slots = range(self.inputs.model.width)
        encodings, orders = zip(*(found.get(slot, numeric) for slot in slots), strict=True)
        segments = offsets_of(np.array(list(map(len, orders)))).tolist()
        ranked = [index for order in orders for index in order]
        return {"enc": encodings, "feature_segments": segments, "sorted_idx": ranked}

    def is_swapped(self, node: TreeNode) -> bool:
        """Return whether our left child becomes XGBoost's right one."""
        # XGBoost sends unknown categories left, and has no condition above infinity.
        if node.threshold is None:
            return not self.inputs.categories[node.feature].others_go_left(node)
        return node.threshold == np.inf

    def tree(self, number: int, nodes: list[TreeNode], rights: list[int]) -> dict[str, Any]:
        """Return one tree, level by level, since a right child must follow its sibling."""
        order, parents, lefts, defaults = [0], [_NO_PARENT], [], []
        for at, index in enumerate(order):
            node = nodes[index]
            lefts.append(-1 if node.feature == LEAF else len(order))
            defaults.append(0)
            if node.feature != LEAF:
                swapped = self.is_swapped(node)
                defaults[-1] = int(self.inputs.sends_left(node, self.missing) != swapped)
                order += [rights[index], index + 1] if swapped else [index + 1, rights[index]]
                parents += [at, at]
        nodes = [nodes[index] for index in order]
        thresholds = np.array([node.threshold or 0.0 for node in nodes])
        bounds = np.where(thresholds == np.inf, -np.inf, float32_conditions(thresholds)).tolist()
        sizes = {
            "num_feature": self.inputs.model.width,
            "num_nodes": len(nodes),
            "num_deleted": 0,
            "size_leaf_vector": 1,
        }
        return {
            "id": number,
            "tree_param": {name: str(size) for name, size in sizes.items()},
            "parents": parents,
            "left_children": lefts,
            "right_children": [left + 1 if left > 0 else -1 for left in lefts],
            "split_indices": [max(node.feature, 0) for node in nodes],
            "split_conditions": [
                n.value if n.feature == LEAF else c for n, c in zip(nodes, bounds, strict=True)
            ],
            "default_left": defaults,
            "base_weights": [node.value for node in nodes],
            "loss_changes": [node.gain for node in nodes],
            "sum_hessian": [node.cover for node in nodes],
            **self._set_fields(nodes),
        }

    def _set_fields(self, nodes: list[TreeNode]) -> dict[str, list]:
        sets = {at: self._right_set(n) for at, n in enumerate(nodes) if n.categories is not None}
        sizes = list(map(len, sets.values()))
        return {
            "split_type": [int(at in sets) for at in range(len(nodes))],
            "categories": [code for members in sets.values() for code in members],
            "categories_nodes": list(sets),
            "categories_segments": offsets_of(np.array(sizes, int))[:-1].tolist(),
            "categories_sizes": sizes,
        }

    def _right_set(self, node: TreeNode) -> list[int]:
        """Return the entries that go right, or an unused code, as XGBoost takes no empty set."""
        categories, entries = self.inputs.categories[node.feature], self.entries[node.feature]
        right = categories.going_left(node) != categories.others_go_left(node)
        return np.flatnonzero(right[entries.codes]).tolist() or [len(entries.values) + (1 << 16)]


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
    if errors[_DISTRIBUTION] != "normal":
        raise InputError(f"{_DISTRIBUTION} must be 'normal', not '{errors[_DISTRIBUTION]}'.")
    return float(errors[_SCALE])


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
    if (
        has_targets and objective == "reg:quantileerror"
    ):  # The file does not say if they get sorted.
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
    counts = json.loads(learner["attributes"].get(_CATEGORY_COUNTS, "null"))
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

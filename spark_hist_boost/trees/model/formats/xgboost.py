"""A model in XGBoost's JSON format, as an ensemble.

XGBoost rounds a value to float32, and sends it left if it is below the condition. A category goes
right if it is in the split's set. From version 3.1 the file also has what the codes stand for.

An ensemble in XGBoost's JSON format.

XGBoost has one kind of missing value, which is NaN, an absent entry and the number `missing` at
once. An export sends it the way of NaN, or else the way of that number.

From version 3.1, XGBoost finds a pandas column's categories in the file's lists. Those lists get
further entries here, which make up for two faults in its search; see `_Entries`.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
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
    conditions,
    float32_ranges,
    refuse,
)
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

CATEGORY_COUNTS = "spark_hist_boost_categories"  # an attribute: by slot, how many entries are real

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
_LAST = b"\x7f" * 2  # XGBoost orders strings by their signed bytes
_MOST_CUTS = 2000
_FEWEST_STEPS = 1000  # of float32, across the thresholds of a feature that it rounds


def to_xgboost(model: Portable, accept: Sequence[str] = (), missing: float = np.nan) -> str:
    inputs, outputs = ExportInput(model), len(model.ensemble.initial_scores)
    _check_precision(inputs, accept)
    writer = _Writer(inputs, missing)
    trees = [writer.tree(number, *tree) for number, tree in enumerate(model.trees())]
    booster = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "tree_info": [number % outputs for number in range(len(trees))],
        "trees": trees,
    }
    classes = {"num_class": str(outputs if model.task == "multiclass" else 0)}
    sizes = {"num_feature": str(model.width), "num_target": "1"}
    attributes = {} if np.isnan(missing) else {"missing": repr(missing)}
    if categories := inputs.categories:
        booster["cats"] = writer.encoding()
        attributes[CATEGORY_COUNTS] = json.dumps({s: len(c.words) for s, c in categories.items()})
    learner = {
        "attributes": attributes,
        "feature_names": inputs.names,
        "feature_types": [
            "c" if slot in categories else "float" for slot in range(model.width * bool(categories))
        ],
        "gradient_booster": {"name": "gbtree", "model": booster},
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
    # XGBoost does not decode JSON's escapes of characters.
    return json.dumps({"learner": learner, "version": [3, 1, 0]}, ensure_ascii=False)


def telling_from_missing(inputs: ExportInput, value: float) -> set[int]:
    """The slots in which some split sends this number and NaN different ways."""
    writer = _Writer(inputs, float(value))
    splits = (node for nodes, _ in inputs.model.trees() for node in nodes if node.feature != LEAF)
    return {node.feature for node in splits if writer.missing_left(node) != node.missing_left}


def _check_precision(inputs: ExportInput, accept: Sequence[str]) -> None:
    """Refuses thresholds that float32 merges, or that part close whole numbers which it merges."""
    for slot, thresholds in inputs.thresholds.items():
        firsts, lasts = float32_ranges(thresholds)
        # Between 0.15 and the float64 after it, which imports have, lies no value to get wrong.
        with np.errstate(invalid="ignore", over="ignore"):
            are_apart = ~(np.diff(thresholds) <= 4 * np.abs(np.spacing(thresholds[1:])))
            finite = thresholds[np.isfinite(thresholds)]
            steps = np.abs(np.spacing(finite.astype(np.float32)))
        is_coarse = (steps > 1) & (finite % 1 == 0.5)
        is_narrow = is_coarse.any() and np.ptp(finite) < _FEWEST_STEPS * steps[is_coarse].max()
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
            # A cut that is not listed had better be refused, which only one beyond all entries is.
            guards: list = [*map(_just_before, codes), *[_LAST] * (len(codes) == len(words))]
        else:
            codes = {word: code for code, word in enumerate(words)}
            guards = [*(word - 1 for word in words), 2**63 - 1]
        return cls(list(dict.fromkeys([*codes, *guards])), np.array(list(codes.values())))

    def encoding(self) -> tuple[dict[str, Any], list[int]]:
        """With the order in which XGBoost searches them."""
        keys, encoding = self.values, {"type": _INT64_ARRAY, "values": self.values}
        if isinstance(self.values[0], bytes):
            keys = [np.frombuffer(own, np.int8).tolist() for own in self.values]
            offsets = offsets_of(np.array(list(map(len, keys)))).tolist()
            encoding = {"offsets": offsets, "values": [byte for key in keys for byte in key]}
        return encoding, sorted(range(len(keys)), key=keys.__getitem__)


def _just_before(spelt: bytes) -> bytes:
    if spelt[-1:] in (b"", b"\x80"):
        return spelt[:-1]
    return spelt[:-1] + bytes([(spelt[-1] - 1) % 256]) + _LAST


def _cuts_of_other_lists(words: list[str]) -> Iterator[tuple[int, bytes]]:
    """The codes and cuts of frames that list the categories otherwise, if there are few.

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
            if len(found) + len(leftovers) > len(words) + _MOST_CUTS:
                return
        yield from sorted((min(codes), cut) for cut, codes in found.items() if len(codes) == 1)


@dataclass(frozen=True)
class _Writer:
    inputs: ExportInput
    missing: float

    @cached_property
    def entries(self) -> dict[int, _Entries]:
        return {slot: _Entries.of(own) for slot, own in self.inputs.categories.items()}

    def encoding(self) -> dict[str, Any]:
        found = {slot: own.encoding() for slot, own in self.entries.items()}
        numeric: tuple[dict, list] = {"offsets": [], "values": []}, []
        slots = range(self.inputs.model.width)
        encodings, orders = zip(*(found.get(slot, numeric) for slot in slots), strict=True)
        segments = offsets_of(np.array(list(map(len, orders)))).tolist()
        ranked = [place for order in orders for place in order]
        return {"enc": encodings, "feature_segments": segments, "sorted_idx": ranked}

    def missing_left(self, node: TreeNode) -> bool:
        """Where XGBoost's missing values are to go, among our children."""
        conventions = self.inputs.model.ensemble.conventions
        if np.isnan(self.missing):
            return node.missing_left
        if node.threshold is None:
            left = self.inputs.categories[node.feature].going_left(node)
            is_code = self.missing.is_integer() and 0 <= self.missing < len(left)
            return bool(left[int(self.missing)]) if is_code else node.missing_left
        if node.tree < conventions.missing_trees and conventions.is_missing(self.missing):
            return node.missing_left
        return self.missing <= node.threshold

    def is_swapped(self, node: TreeNode) -> bool:
        """XGBoost's left is where unknown categories go, and no condition is above infinity."""
        if node.threshold is None:
            return not self.inputs.categories[node.feature].others_go_left(node)
        return node.threshold == np.inf

    def tree(self, number: int, nodes: list[TreeNode], rights: list[int]) -> dict[str, Any]:
        """Level by level, since a right child must follow its sibling."""
        order, parents, lefts, defaults = [0], [_NO_PARENT], [], []
        for at, place in enumerate(order):
            node = nodes[place]
            lefts.append(-1 if node.feature == LEAF else len(order))
            defaults.append(0)
            if node.feature != LEAF:
                swapped = self.is_swapped(node)
                defaults[-1] = int(self.missing_left(node) != swapped)
                order += [rights[place], place + 1] if swapped else [place + 1, rights[place]]
                parents += [at, at]
        nodes = [nodes[place] for place in order]
        thresholds = np.array([node.threshold or 0.0 for node in nodes])
        bounds = np.where(thresholds == np.inf, -np.inf, conditions(thresholds)).tolist()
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
            "right_children": [left + (left > 0) for left in lefts],
            "split_indices": [max(node.feature, 0) for node in nodes],
            "split_conditions": [
                n.value if n.feature == LEAF else c for n, c in zip(nodes, bounds, strict=True)
            ],
            "default_left": defaults,
            "base_weights": [node.value for node in nodes],
            "loss_changes": [node.gain for node in nodes],
            "sum_hessian": [node.cover for node in nodes],
            **self._sets(nodes),
        }

    def _sets(self, nodes: list[TreeNode]) -> dict[str, list]:
        sets = {at: self._members(n) for at, n in enumerate(nodes) if n.categories is not None}
        sizes = list(map(len, sets.values()))
        return {
            "split_type": [int(at in sets) for at in range(len(nodes))],
            "categories": [code for members in sets.values() for code in members],
            "categories_nodes": list(sets),
            "categories_segments": offsets_of(np.array(sizes, int))[:-1].tolist(),
            "categories_sizes": sizes,
        }

    def _members(self, node: TreeNode) -> list[int]:
        """The entries that go right. XGBoost takes no empty set, so that gets a code beyond all."""
        categories, entries = self.inputs.categories[node.feature], self.entries[node.feature]
        right = categories.going_left(node) != categories.others_go_left(node)
        return np.flatnonzero(right[entries.codes]).tolist() or [len(entries.values) + (1 << 16)]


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

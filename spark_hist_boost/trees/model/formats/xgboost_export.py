"""Writing XGBoost's JSON format.

XGBoost rounds a value to float32, and sends it left if it is below the condition. A category goes
right if it is in the split's set. NaN, an absent entry and the number `missing` are all the same
missing value there, so an export sends that the way of NaN, or else the way of one number.

From version 3.1 the file lists what the codes stand for, and XGBoost looks a pandas column's
categories up in those lists. An export adds entries that make up for two faults in that search;
see `_Entries`.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.model.ensemble import (
    LEAF,
    TreeNode,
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
    SURVIVAL,
    Portable,
    checked_missing,
)

# This attribute of our exports says how many entries of each slot's list are real categories.
CATEGORY_COUNTS = "spark_hist_boost_categories"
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
DISTRIBUTION, SCALE = "aft_loss_distribution", "aft_loss_distribution_scale"
_NO_PARENT = 2**31 - 1
_INT64_ARRAY = 15  # among the kinds of XGBoost's JSON values
_LAST = b"\x7f" * 2  # XGBoost orders strings by their signed bytes.
_MAX_CUTS = 2000
_MIN_STEPS = 1000  # float32 steps across the thresholds of a feature that float32 rounds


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
        attributes[CATEGORY_COUNTS] = json.dumps({s: len(c.words) for s, c in categories.items()})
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
            "aft_loss_param": {DISTRIBUTION: "normal", SCALE: repr(model.scale)},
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

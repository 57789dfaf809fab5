"""A model in LightGBM's text format, as an ensemble.

The trees know categories only as codes. For a model trained on pandas, the file's last line lists
what the codes stand for, but not in which columns. `_owners` finds those from the header.

An ensemble in LightGBM's text format.

LightGBM compares in float64 as we do, and takes an absent entry for 0, so the trees carry over as
they are. The lists of categories go in the last line, where its Python package looks for them.
"""

import json
import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.model.ensemble import (
    LEAF,
    LIGHTGBM,
    LIGHTGBM_ZERO,
    Conventions,
    TreeNode,
    last_below,
)
from spark_hist_boost.trees.model.formats.export_input import (
    ExportInput,
    distinct_names,
    exported,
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


_PLAIN = "regression", "regression_l1", "huber", "fair", "quantile", "mape"
_TASKS: dict[str, Task] = {
    "multiclass": "multiclass",
    "lambdarank": "ranking",
    "rank_xendcg": "ranking",
    **{name: name for name in LOGARITHMIC},
    **dict.fromkeys(_PLAIN, "regression"),
}

Fields = dict[str, list[str]]


def from_lightgbm(text: str, iterations: int | None = None, frame: Any = None) -> Portable:
    trees_text, rest = text.replace("\r\n", "\n").split("\nend of trees", 1)
    header, *trees = map(_parsed_fields, re.split(r"\n(?=Tree=)", trees_text))
    task, factor = _task(header.get("objective", ["custom"]))
    outputs, names = int(header["num_tree_per_iteration"][0]), header["feature_names"]
    trees = trees[: outputs * kept_iterations(iterations, len(trees) // outputs)]
    if "average_output" in header:  # a random forest
        factor /= len(trees) // outputs
    nodes = [
        node
        for number, tree in enumerate(trees)
        for node in in_preorder(
            0 if int(tree["num_leaves"][0]) > 1 else ~0, partial(_node, tree, number, factor)
        )
    ]
    codes: Words = {}
    for node in (node for node in nodes if node.categories is not None):
        codes.setdefault(node.feature, {}).update((code, code) for code in node.categories or ())
    width, lists = len(names), _pandas_lists(rest)
    names = names * (names != [f"Column_{slot}" for slot in range(width)])
    if frame is None:
        owners = _owners(lists, header["feature_infos"], {*codes, *_declared(rest)}, nodes)
    else:
        frame = training_columns(frame, names, width, lambda name: name.replace(" ", "_"))
        owners, names = list(categories_of(frame)), list(map(str, frame.columns)) * bool(names)
        if len(owners) != len(lists):
            raise InputError(
                f"The model was trained on {len(lists)} columns of pandas categories, but frame "
                f"has {len(owners)}."
            )
    words: Words = {s: dict(enumerate(own)) for s, own in zip(owners, lists, strict=True) if own}
    zero_trees = _trees_without_zeros(trees)
    bare = sorted(codes.keys() - words.keys())
    conventions = Conventions(LIGHTGBM, 0.0 if zero_trees else None, zero_trees, bare)
    return assembled(nodes, np.zeros(outputs), codes | words, conventions, task, names, width)


def _parsed_fields(block: str) -> Fields:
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
    if -LIGHTGBM_ZERO <= threshold < 0:  # the threshold itself is read as 0, and goes right
        threshold = float(np.nextafter(-LIGHTGBM_ZERO, -1))
    has_default = decision & (NAN_IS_MISSING | ZERO_IS_MISSING)  # or else NaN is read as 0
    missing_left = decision & DEFAULT_LEFT if has_default else threshold >= 0
    return node._replace(threshold=threshold, missing_left=bool(missing_left)), children


def _trees_without_zeros(trees: list[Fields]) -> int:
    """How many trees, from the first, were trained with `zero_as_missing`."""
    kinds = [
        {own for own in map(int, filter(None, tree["decision_type"])) if not own & CATEGORICAL}
        for tree in trees
    ]
    zeros = [at for at, own in enumerate(kinds) if any(kind & ZERO_IS_MISSING for kind in own)]
    count = max(zeros, default=-1) + 1
    if any(kind & NAN_IS_MISSING for own in kinds[:count] for kind in own):
        raise InputError("A LightGBM model that took up zero_as_missing midway cannot be read.")
    return count


def _pandas_lists(rest: str) -> list[list]:
    found = re.search(r"^pandas_categorical:(.*)", rest, re.MULTILINE)
    lists = (found and json.loads(found[1])) or []
    return list(map(_without_stand_ins, lists))


def _without_stand_ins(words: list) -> list:
    """Our export may list a number for each string, after the strings."""
    half = len(words) // 2
    is_ours = half and words[half:] == list(range(half)) and isinstance(words[0], str)
    return words[:half] if is_ours else words


def _declared(rest: str) -> list[int]:
    listed = re.search(r"^\[categorical_feature: ([\d,]+)]", rest, re.MULTILINE)
    return list(map(int, listed[1].split(","))) if listed else []


class _Column(NamedTuple):
    """What the header tells of a column's values in training."""

    is_categorical: bool
    codes: tuple[float, float] | None  # the least and the greatest; None if it was constant

    @classmethod
    def of(cls, info: str, is_declared: bool) -> "_Column":
        """`info` is `none`, a range as `[0:3]`, or the frequent codes as `-1:0:2`."""
        if info == "none":
            return cls(is_declared, None)
        values = [float(own) for own in info.strip("[]").split(":")]
        if info.startswith("["):
            return cls(False, (values[0], values[-1]))
        return cls(True, (0.0, max(values)))

    def could_have(self, words: list) -> bool:
        return all(own.is_integer() and 0 <= own < len(words) for own in self.codes or ())

    @property
    def span(self) -> float:
        return 0 if self.codes is None else self.codes[1] - self.codes[0] + 1

    def has_all(self, words: list) -> bool:
        """Whether its codes span the list."""
        return self.codes is not None and self.could_have(words) and self.span == len(words)


def _owners(
    lists: list[list], infos: list[str], declared: set[int], nodes: list[TreeNode]
) -> list[int]:
    """The slot of each list of categories. They ascend.

    An ordered column has a list but counts as numeric, and a column of bare codes counts as
    categorical but has none. So there are two kinds of evidence: that a column is categorical, and
    that its codes span the list. Whichever counts first, the same answer must come out.
    """
    columns = [
        _Column.of(info, slot in declared) for slot, info in enumerate(infos if lists else ())
    ]
    more = len(lists) + 1
    owners, others = (_best_owners(lists, columns, *weights) for weights in ((more, 1), (1, more)))
    if owners is None or owners != others or _has_rival(lists, columns, owners, nodes):
        raise InputError(
            "The model lists the categories of pandas columns, but does not tell which columns "
            f"those are. {PASS_FRAME}"
        )
    return owners


def _best_owners(
    lists: list[list], columns: list[_Column], if_categorical: int, if_spanned: int
) -> list[int] | None:
    """By dynamic programming over the columns. None if nothing fits, or two answers tie."""
    # For the first 0, 1, ... lists: the greatest merit so far, and the owners that have it.
    best: list[tuple[float, list[int] | None]] = [(0, []), *[(-np.inf, None)] * len(lists)]
    for slot, column in enumerate(columns):
        for place, words in reversed(list(enumerate(lists))):
            if column.could_have(words):
                merit, owners = best[place]
                merit += if_categorical * column.is_categorical + if_spanned * column.has_all(words)
                if merit >= (before := best[place + 1][0]):
                    is_alone = merit > before and owners is not None
                    best[place + 1] = merit, [*(owners or ()), slot] if is_alone else None
    return best[-1][1]


def _has_rival(
    lists: list[list], columns: list[_Column], owners: list[int], nodes: list[TreeNode]
) -> bool:
    """Whether a list of numbers could as well be that of another column, an ordered one.

    Strings in the wrong column are refused in scoring, but numbers would be misread.
    """
    used = {node.feature for node in nodes}
    rivals = [s for s, own in enumerate(columns) if not own.is_categorical and s not in owners]
    for words, owner in zip(lists, owners, strict=True):
        own = columns[owner]
        if not words or isinstance(words[0], str):
            continue
        if own.is_categorical and words == list(range(len(words))):
            continue  # bare codes would be read the same
        # Training may have had no rows of some categories, so a span alone rules out no rival.
        for slot in (s for s in rivals if not own.is_categorical or columns[s].span >= own.span):
            moved = zip(lists, sorted({*owners, slot} - {owner}), strict=True)
            if {slot, owner} & used and all(columns[s].could_have(each) for each, s in moved):
                return True
    return False

"""Writing and reading LightGBM's text format.

LightGBM compares in float64 as we do, and takes an absent entry for 0, so the trees carry over as
they are. They know categories only as codes. For a model trained on pandas, the file's last line
lists what the codes stand for, but not in which columns. `_slots_of_lists` infers those from the
header.
"""

import json
import re
from collections.abc import Sequence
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
    exported_thresholds,
    refuse,
)
from spark_hist_boost.trees.model.formats.portable import (
    LOGARITHMIC,
    PASS_FRAME,
    CodeBook,
    Portable,
    Task,
    assemble,
    categories_of,
    in_preorder,
    kept_iterations,
    parsing,
    training_columns,
)

# These are the bits of a `decision_type`.
_CATEGORICAL, _DEFAULT_LEFT, _ZERO_MISSING, _NAN_MISSING = 1, 2, 4, 8
_OBJECTIVES = {
    "regression": "regression",
    "poisson": "poisson",
    "gamma": "gamma",
    "tweedie": "tweedie",
    "ranking": "lambdarank",
    "binary": "binary sigmoid:1",
    "multiclass": "multiclass num_class:{}",
    "aft": "gamma",  # LightGBM has no survival, but these also predict a score's exponential.
    "cox": "poisson",
}
# Without an objective, LightGBM predicts the raw scores.
_OBJECTIVES_OF_TARGETS = {"regression": "", "binary": "multiclassova num_class:{} sigmoid:1"}
_MAX_COUNT = 2**31 - 1
_NOT_IN_NAMES = r'[ \x00-\x1f",:\[\]{}\\]|^$'  # `dump_model` writes them into JSON as they are.
_PLAIN_REGRESSIONS = "regression", "regression_l1", "huber", "fair", "quantile", "mape"
_TASKS: dict[str, Task] = {
    "multiclass": "multiclass",
    "lambdarank": "ranking",
    "rank_xendcg": "ranking",
    **{name: name for name in LOGARITHMIC},
    **dict.fromkeys(_PLAIN_REGRESSIONS, "regression"),
}

_Fields = dict[str, list[str]]  # a block of the file: its lines' values, by their keys


def to_lightgbm(model: Portable, accept: Sequence[str] = ()) -> str:
    """Return the model's text. Raise if the format loses something that `accept` does not list."""
    inputs, outputs = ExportInput(model), len(model.ensemble.initial_scores)
    _check_limitations(inputs, accept)
    names = list(map(inputs.name_of, range(model.width)))
    header = {
        "version": "v4",
        "num_class": outputs,
        "num_tree_per_iteration": outputs,
        "label_index": 0,
        "max_feature_idx": model.width - 1,
        **({"objective": objective.format(outputs)} if (objective := _objective(model)) else {}),
        "feature_names": distinct_names(names, _NOT_IN_NAMES) if model.names else names,
        "feature_infos": ["none"] * model.width,
    }
    blocks = ["tree\n" + _write_block(header)]
    for number, (nodes, rights) in enumerate(model.trees()):
        blocks.append(_write_block({"Tree": number} | _tree_fields(inputs, nodes, rights, accept)))
    blocks.append("end of trees\n")
    if inputs.categories:
        slots = ",".join(map(str, inputs.categories))
        blocks.append(f"parameters:\n[categorical_feature: {slots}]\nend of parameters\n")
    # Even an empty list matters: without one, LightGBM would read categories as the frame's codes.
    lists = [listed.words + listed.stand_ins for listed in inputs.categories.values()]
    return "\n".join([*blocks, f"pandas_categorical:{json.dumps(lists)}\n"])


def _objective(model: Portable) -> str:
    objectives = _OBJECTIVES if model.targets == 1 else _OBJECTIVES_OF_TARGETS
    if model.task not in objectives:
        raise InputError(
            f"LightGBM cannot hold several targets with lossType='{model.task}'. Use toXGBoost, "
            "toONNX or toSQLTransformer."
        )
    return objectives[model.task]


def _check_limitations(inputs: ExportInput, accept: Sequence[str]) -> None:
    if missing := inputs.model.ensemble.conventions.missing:
        fault = f"The model takes {missing:g} for a missing value, and LightGBM would need NaN."
        refuse("missing", accept, fault)
    signs = 0.0, last_below(np.float32(0))  # These thresholds only ask for a value's sign.
    for slot, thresholds in inputs.thresholds.items():
        if ((np.abs(thresholds) < LIGHTGBM_ZERO) & ~np.isin(thresholds, signs)).any():
            name = inputs.name_of(slot)
            fault = f"The model parts values of '{name}' below 1e-35, which LightGBM reads as 0."
            refuse("precision", accept, fault)


def _write_block(fields: dict[str, Any]) -> str:
    listed = {key: value if isinstance(value, list) else [value] for key, value in fields.items()}
    return "".join(f"{key}={' '.join(map(str, values))}\n" for key, values in listed.items())


def _tree_fields(
    inputs: ExportInput, nodes: list[TreeNode], rights: list[int], accept: Sequence[str]
) -> dict:
    """Return one tree's block. LightGBM numbers splits from 0 up, and leaves from -1 down."""
    splits = [index for index, node in enumerate(nodes) if node.feature != LEAF]
    leaves = [index for index, node in enumerate(nodes) if node.feature == LEAF]
    numbers = {p: n for n, p in enumerate(splits)} | {p: ~n for n, p in enumerate(leaves)}
    sets: list[list[int]] = []
    decisions = []
    for index in splits:
        node, children = nodes[index], (numbers[index + 1], numbers[rights[index]])
        if node.categories is None:
            decisions.append((*_numeric_decision(inputs, node), *children))
            continue
        sets.append(_bitset(inputs, node, accept))
        children = children[::-1] if node.missing_left else children
        decisions.append((len(sets) - 1, _NAN_MISSING | _CATEGORICAL, *children))
    fields = {
        "num_leaves": len(leaves),
        "num_cat": len(sets),
        "split_feature": [nodes[index].feature for index in splits],
        "split_gain": [nodes[index].gain for index in splits],
        **{
            name: [decision[part] for decision in decisions]
            for part, name in enumerate(["threshold", "decision_type", "left_child", "right_child"])
        },
        **_statistics("leaf", [nodes[index] for index in leaves]),
        **_statistics("internal", [nodes[index] for index in splits]),
    }
    if sets:
        fields["cat_boundaries"] = np.cumsum([0, *map(len, sets)]).tolist()
        fields["cat_threshold"] = [word for bitset in sets for word in bitset]
    return fields | {"is_linear": 0, "shrinkage": 1}


def _numeric_decision(inputs: ExportInput, node: TreeNode) -> tuple[float, int]:
    """Return the threshold and the `decision_type`. Where zero is missing, NaN is too."""
    conventions = inputs.model.ensemble.conventions
    zero_is_missing = conventions.missing == 0 and node.tree < conventions.missing_trees
    missing = _ZERO_MISSING if zero_is_missing else _NAN_MISSING
    default = _DEFAULT_LEFT if node.missing_left else 0
    return float(exported_thresholds(node.threshold)), missing | default


def _bitset(inputs: ExportInput, node: TreeNode, accept: Sequence[str]) -> list[int]:
    """Return the codes that go left, as 32-bit words. Others go right, with missing values."""
    categories = inputs.categories[node.feature]
    if categories.others_go_left(node) != node.missing_left:
        fault = (
            f"The model tells unknown codes of '{inputs.name_of(node.feature)}' from missing ones. "
            f"LightGBM can do so only for the codes from 0 to {categories.words[-1]}."
        )
        refuse("codes", accept, fault)
    bits = categories.going_left(node) != node.missing_left
    bits = np.trim_zeros(np.tile(bits, 2) if categories.stand_ins else bits, "b")
    padded = np.pad(bits, (0, 32 - len(bits) % 32))
    return np.packbits(padded, bitorder="little").view("<u4").tolist()


def _statistics(kind: str, nodes: list[TreeNode]) -> dict[str, list]:
    return {
        f"{kind}_value": [node.value for node in nodes],
        f"{kind}_weight": [node.cover for node in nodes],
        f"{kind}_count": [min(node.rows, _MAX_COUNT) for node in nodes],
    }


@parsing("LightGBM's text")
def from_lightgbm(model: Any, iterations: int | None = None, frame: Any = None) -> Portable:
    """Read a `Booster`, an `LGBMModel` or their text. The objects are known by their members."""
    text = getattr(model, "booster_", model)
    if hasattr(text, "model_to_string"):  # By default it stops where `predict` does.
        text = text.model_to_string(num_iteration=None if iterations is None else -1)
    text = text.decode() if isinstance(text, bytes) else text
    body, footer = text.replace("\r\n", "\n").split("\nend of trees", 1)
    header, *trees = map(_read_block, re.split(r"\n(?=Tree=)", body))
    task, factor = _read_task(header.get("objective", ["custom"]))
    outputs, names = int(header["num_tree_per_iteration"][0]), header["feature_names"]
    trees = trees[: outputs * kept_iterations(iterations, len(trees) // outputs)]
    if "average_output" in header:  # This is a random forest.
        factor /= len(trees) // outputs
    nodes: list[TreeNode] = []
    for number, tree in enumerate(trees):
        root = 0 if int(tree["num_leaves"][0]) > 1 else ~0
        nodes += in_preorder(root, partial(_read_node, tree, number, factor))
    codes: CodeBook = {}
    for node in (node for node in nodes if node.categories is not None):
        codes.setdefault(node.feature, {}).update((code, code) for code in node.categories or ())

    width, lists = len(names), _pandas_lists(footer)
    if names == [f"Column_{slot}" for slot in range(width)]:
        names = []
    if frame is None:
        categorical = {*codes, *_declared_categorical(footer)}
        slots = _slots_of_lists(lists, header["feature_infos"], categorical, nodes)
    else:
        frame = training_columns(frame, names, width, lambda name: name.replace(" ", "_"))
        names = list(map(str, frame.columns)) if names else []
        slots = list(categories_of(frame))
        if len(slots) != len(lists):
            raise InputError(
                f"The model was trained on {len(lists)} columns of pandas categories, but frame "
                f"has {len(slots)}."
            )
    listed: CodeBook = {s: dict(enumerate(w)) for s, w in zip(slots, lists, strict=True) if w}
    zero_trees, code_slots = _zero_as_missing_trees(trees), sorted(codes.keys() - listed.keys())
    conventions = Conventions(LIGHTGBM, 0.0 if zero_trees else None, zero_trees, code_slots)
    return assemble(nodes, np.zeros(outputs), codes | listed, conventions, task, names, width)


def _read_block(block: str) -> _Fields:
    lines = (line.partition("=") for line in block.split("\n"))
    return {name: values.split(" ") for name, _, values in lines}


def _read_task(objective: list[str]) -> tuple[Task, float]:
    """Return the objective's task, and the factor that turns its scores into ours."""
    if objective[0] == "binary":
        return "binary", float(objective[1].removeprefix("sigmoid:"))
    if objective[0] in _TASKS and "sqrt" not in objective:
        return _TASKS[objective[0]], 1.0
    raise InputError(
        f"LightGBM's objective '{' '.join(objective)}' cannot be read. These can: binary, "
        f"{', '.join(_TASKS)}."
    )


def _read_node(tree: _Fields, number: int, factor: float, index: int) -> tuple[TreeNode, list[int]]:
    if tree.get("is_linear") == ["1"]:
        raise InputError("LightGBM's linear trees cannot be read.")
    kind, at = ("internal", index) if index >= 0 else ("leaf", ~index)
    value, cover, rows = (tree[f"{kind}_{name}"][at] or 0 for name in ("value", "weight", "count"))
    node = TreeNode(number, float(value) * factor, float(cover), int(rows))
    if index < 0:
        return node, []
    node = node._replace(feature=int(tree["split_feature"][at]), gain=float(tree["split_gain"][at]))
    children = [int(tree[f"{side}_child"][at]) for side in ("left", "right")]
    decision, threshold = int(tree["decision_type"][at]), float(tree["threshold"][at])
    if decision & _CATEGORICAL:
        start, stop = map(int, tree["cat_boundaries"][int(threshold) :][:2])
        bits = np.array(tree["cat_threshold"][start:stop], "<u4").view(np.uint8)
        members = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
        return node._replace(categories=members.tolist()), children
    if -LIGHTGBM_ZERO <= threshold < 0:  # The threshold itself is read as 0, and goes right.
        threshold = float(np.nextafter(-LIGHTGBM_ZERO, -1))
    has_default = decision & (_NAN_MISSING | _ZERO_MISSING)  # Otherwise NaN is read as 0.
    missing_left = decision & _DEFAULT_LEFT if has_default else threshold >= 0
    return node._replace(threshold=threshold, missing_left=bool(missing_left)), children


def _zero_as_missing_trees(trees: list[_Fields]) -> int:
    """Return how many trees, from the first, were trained with `zero_as_missing`."""
    decisions = [
        (number, decision)
        for number, tree in enumerate(trees)
        for decision in map(int, filter(None, tree["decision_type"]))
        if not decision & _CATEGORICAL
    ]
    count = max((number + 1 for number, bits in decisions if bits & _ZERO_MISSING), default=0)
    if any(number < count and bits & _NAN_MISSING for number, bits in decisions):
        raise InputError("A LightGBM model that took up zero_as_missing midway cannot be read.")
    return count


def _pandas_lists(footer: str) -> list[list]:
    found = re.search(r"^pandas_categorical:(.*)", footer, re.MULTILINE)
    lists = (found and json.loads(found[1])) or []
    return list(map(_without_stand_ins, lists))


def _without_stand_ins(words: list) -> list:
    """Drop the stand-in numbers that our export may list after the strings."""
    half = len(words) // 2
    is_ours = half and words[half:] == list(range(half)) and isinstance(words[0], str)
    return words[:half] if is_ours else words


def _declared_categorical(footer: str) -> list[int]:
    listed = re.search(r"^\[categorical_feature: ([\d,]+)]", footer, re.MULTILINE)
    return list(map(int, listed[1].split(","))) if listed else []


class _Column(NamedTuple):
    """What the header tells of a column's values in training."""

    is_categorical: bool
    codes: tuple[float, float] | None  # the least and the greatest; None if it was constant

    @classmethod
    def of(cls, info: str, is_declared: bool) -> "_Column":
        """Parse `none`, a range as `[0:3]`, or the frequent codes as `-1:0:2`."""
        if info == "none":
            return cls(is_declared, None)
        values = [float(value) for value in info.strip("[]").split(":")]
        if info.startswith("["):
            return cls(False, (values[0], values[-1]))
        return cls(True, (0.0, max(values)))

    def could_have(self, words: list) -> bool:
        return all(code.is_integer() and 0 <= code < len(words) for code in self.codes or ())

    @property
    def span(self) -> float:
        return 0 if self.codes is None else self.codes[1] - self.codes[0] + 1

    def has_all(self, words: list) -> bool:
        """Return whether the column's codes span the list."""
        return self.codes is not None and self.could_have(words) and self.span == len(words)


def _slots_of_lists(
    lists: list[list], infos: list[str], declared: set[int], nodes: list[TreeNode]
) -> list[int]:
    """Infer the slot of each list of categories, or raise. The slots ascend with the lists.

    An ordered column has a list but counts as numeric, and a column of bare codes counts as
    categorical but has none. So there are two kinds of evidence: that a column is categorical, and
    that its codes span the list. Whichever counts first, the same answer must come out.
    """
    if not lists:
        return []
    columns = [_Column.of(info, slot in declared) for slot, info in enumerate(infos)]
    decisive = len(lists) + 1  # One such point outweighs all of the other kind.
    slots = _best_slots(lists, columns, if_categorical=decisive, if_spanned=1)
    others = _best_slots(lists, columns, if_categorical=1, if_spanned=decisive)
    if slots is None or slots != others or _has_rival(lists, columns, slots, nodes):
        raise InputError(
            "The model lists the categories of pandas columns, but does not tell which columns "
            f"those are. {PASS_FRAME}"
        )
    return slots


def _best_slots(
    lists: list[list], columns: list[_Column], if_categorical: int, if_spanned: int
) -> list[int] | None:
    """Return the slots with the most evidence, or None if nothing fits or two answers tie."""
    # By dynamic programming, `best[n]` has the top score for the first n lists, and their slots.
    best: list[tuple[float, list[int] | None]] = [(0, []), *[(-np.inf, None)] * len(lists)]
    for slot, column in enumerate(columns):
        for index, words in reversed(list(enumerate(lists))):
            if column.could_have(words):
                score, slots = best[index]
                score += if_categorical if column.is_categorical else 0
                score += if_spanned if column.has_all(words) else 0
                if score >= (before := best[index + 1][0]):
                    is_alone = score > before and slots is not None
                    best[index + 1] = score, [*(slots or ()), slot] if is_alone else None
    return best[-1][1]


def _has_rival(
    lists: list[list], columns: list[_Column], slots: list[int], nodes: list[TreeNode]
) -> bool:
    """Return whether a list of numbers could as well belong to another, ordered column.

    Strings in the wrong column are refused in scoring, but numbers would be misread.
    """
    used = {node.feature for node in nodes}
    rivals = [s for s, c in enumerate(columns) if not c.is_categorical and s not in slots]
    for words, chosen in zip(lists, slots, strict=True):
        column = columns[chosen]
        if not words or isinstance(words[0], str):
            continue
        if column.is_categorical and words == list(range(len(words))):
            continue  # Bare codes would be read the same.
        # Training may have had no rows of some categories, so a span alone rules out no rival.
        for slot in rivals:
            if column.is_categorical and columns[slot].span < column.span:
                continue
            moved = zip(lists, sorted({*slots, slot} - {chosen}), strict=True)
            if {slot, chosen} & used and all(columns[s].could_have(other) for other, s in moved):
                return True
    return False

"""Translating a formula into an ONNX graph. This module needs the `onnx` package.

Every value is a tensor (rows, 1), or (rows, length) for a vector, so functions of numbers apply to
vectors as they are. Numbers are float64 throughout.

The operators are standard, but for ONNX Runtime's `Tokenizer`: no standard one takes a string
apart, which matching other spellings of a category needs.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import count
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.formats import terms
from spark_hist_boost.serving.formats.terms import Column, Forest, Formula, Term
from spark_hist_boost.serving.schema import Kind

MAX_BYTES = 2**31 - 1  # of any Protocol Buffers message

_ML, _RUNTIME = "ai.onnx.ml", "com.microsoft"
_VERSIONS = {"": 21, _ML: 5, _RUNTIME: 1}
_IR_VERSION = 10
_DOMAINS = {"LabelEncoder": _ML, "TreeEnsemble": _ML, "Tokenizer": _RUNTIME}
_OPERATORS = {
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negate": "Neg"},
    **{"at_most": "LessOrEqual", "is_nan": "IsNaN", "floor": "Floor", "exp": "Exp"},
}
_DOUBLE, _INTEGER, _STRING = TensorProto.DOUBLE, TensorProto.INT64, TensorProto.STRING
_GROUP_SETS = 256  # A group of trees has about this many splits on sets, each a column of doubles.


def to_onnx(formula: Formula) -> bytes:
    """Return the content of an `.onnx` file."""
    graph = _Graph(formula)
    outputs = []
    for name, term in formula.outputs.items():
        width = formula.widths[name]
        shape = np.array([-1, width] if width else [-1])
        graph.node("Reshape", graph.of(term), shape, outputs=[name])
        outputs.append(helper.make_tensor_value_info(name, _DOUBLE, ["N", *shape[1:].tolist()]))
    inputs = [
        helper.make_tensor_value_info(name, _STRING if kind is Kind.TEXT else _DOUBLE, ["N", width])
        for name, (kind, width) in {c.name: (c.kind, c.width or 1) for c in formula.columns}.items()
    ]
    domains = sorted({node.domain for node in graph.nodes})
    model = helper.make_model(
        helper.make_graph(graph.nodes, "model", inputs, outputs, graph.constants),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid(domain, _VERSIONS[domain]) for domain in domains],
        producer_name="spark_hist_boost",
    )
    return model.SerializeToString()


class _Graph:
    """The nodes of one formula. Each operation is an operator, or a method of its name.

    Methods take and return the names of tensors.
    """

    def __init__(self, formula: Formula) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.of = cache(self._translate)
        taken = {*formula.outputs, *(column.name for column in formula.columns)}
        self._names = (name for name in map("t{}".format, count()) if name not in taken)
        self._known: dict[tuple, str] = {}  # the constants, by their content
        self._items: list[str] = []  # the vectors of the `each` that is being translated
        self._bytes = 0
        rows = self.node("Shape", formula.columns[0].name, end=1)
        self._one_column = self.node("Concat", rows, np.array([1]), axis=0)

    def node(
        self, operator: str, *inputs: Any, outputs: list[str] | None = None, **attributes: Any
    ) -> str:
        """Add a node, and return its output. An input is a tensor's name, or an array."""
        names = [x if isinstance(x, str) else self._tensor(np.asarray(x)) for x in inputs]
        for key, value in attributes.items():
            if isinstance(value, np.ndarray):
                attributes[key] = numpy_helper.from_array(value)
        outputs, domain = outputs or [next(self._names)], _DOMAINS.get(operator, "")
        self.nodes.append(helper.make_node(operator, names, outputs, domain=domain, **attributes))
        self._count(self.nodes[-1])
        return outputs[0]

    def _tensor(self, values: np.ndarray) -> str:
        content = tuple(values.flat) if values.dtype == object else values.tobytes()
        if (key := (values.dtype, values.shape, content)) not in self._known:
            self._known[key] = next(self._names)
            self.constants.append(numpy_helper.from_array(values, self._known[key]))
            self._count(self.constants[-1])
        return self._known[key]

    def _count(self, part: NodeProto | TensorProto) -> None:
        self._bytes += part.ByteSize() + 8  # Its tag and its length come before it.
        if self._bytes > MAX_BYTES:
            raise InputError(f"The model is too large for ONNX, which holds {MAX_BYTES:,} bytes.")

    def _translate(self, term: Term) -> str:
        if term.operation == "each":
            body, *vectors = term.operands
            outer, self._items = self._items, list(map(self.of, vectors))
            result, self._items = self.of(body), outer
            return result
        operands = list(map(self.of, term.operands))
        if operator := _OPERATORS.get(term.operation):
            return self.node(operator, *operands)
        return getattr(self, term.operation)(*operands, *term.data)

    def item(self, place: int) -> str:
        return self._items[place]

    def constant(self, value: Any) -> str:
        return self._tensor(np.array(value, object if isinstance(value, str) else float))

    def read(self, column: Column) -> str:
        return column.name

    def where(self, condition: str, if_true: str, if_false: str) -> str:
        return self.node("Where", condition, if_true, if_false)

    def require(self, condition: str, value: str, message: str) -> str:
        """Index past an array's end. The runtime's error quotes the node's name, the message."""
        index = self.node("Cast", self.node("Not", condition), to=_INTEGER)
        name = f"{message} ({next(self._names)})"  # Nodes' names must differ.
        return self.node("Mul", value, self.node("Gather", [1.0], index, name=name))

    def to_float32(self, number: str) -> str:
        return self.node("Cast", self.node("Cast", number, to=TensorProto.FLOAT), to=_DOUBLE)

    def take(self, index: str, values: np.ndarray) -> str:
        return self.node("Gather", values, self.node("Cast", index, to=_INTEGER))

    def look_up(self, key: str, table: Mapping[Any, float]) -> str:
        keys = np.array(list(table), object if isinstance(next(iter(table)), str) else float)
        values, default = np.array(list(table.values()), float), np.array([np.nan])
        return self.node(
            "LabelEncoder", key, keys_tensor=keys, values_tensor=values, default_tensor=default
        )

    def step(self, number: str, starts: np.ndarray, values: np.ndarray) -> str:
        index = self.node("Expand", 0, self._one_column)
        for stride in terms.halves(len(starts)):
            further = self.node("Add", index, stride)
            is_reached = self.node("LessOrEqual", self.node("Gather", starts, further), number)
            index = self.where(is_reached, further, index)
        return self.node("Gather", values, index)

    def matches(self, text: str, pattern: str) -> str:
        return self.node("RegexFullMatch", text, pattern=pattern)

    def trim(self, text: str, characters: str) -> str:
        other = f"[^{terms.escaped(characters)}]"
        return self.first(self._pieces(text, f"(?s){other}(?:.*{other})?"))

    def rewrite(self, text: str, joined: str, table: Mapping[str, str]) -> str:
        pieces, empty = self._pieces(text, terms.piece_pattern(joined)), self.constant("")
        keys, values = list(table), list(table.values())
        found = self.node(
            "LabelEncoder", pieces, keys_strings=keys, values_strings=values, default_string=""
        )
        return self._join(self.where(self.node("Equal", found, empty), pieces, found))

    def _join(self, pieces: str) -> str:
        """Join each row's strings.

        `Scan` would be shorter, but it reuses its buffers, to which ONNX Runtime's `StringConcat`
        appends. The strings would then grow until memory ran out.
        """
        kinds = [(_INTEGER, []), (TensorProto.BOOL, []), (_STRING, [None]), (_STRING, [None])]
        place, goes_on, so_far, longer = (
            helper.make_tensor_value_info(next(self._names), *kind) for kind in kinds
        )
        piece = next(self._names)
        steps = [
            helper.make_node("Gather", [pieces, place.name], [piece], axis=1),
            helper.make_node("StringConcat", [so_far.name, piece], [longer.name]),
        ]
        body = helper.make_graph(steps, "join", [place, goes_on, so_far], [goes_on, longer])
        length = self.node("Gather", self.node("Shape", pieces), 1)
        start = self.node("Expand", self.constant(""), self.node("Shape", pieces, end=1))
        return self.node("Unsqueeze", self.node("Loop", length, True, start, body=body), [1])

    def _pieces(self, text: str, pattern: str) -> str:
        """Return each row's matches, and then at least one empty string."""
        # The tokenizer loses an axis if it has no rows, so it gets one more.
        rows = self.node("Concat", self.node("Squeeze", text, [1]), np.array(["."], object), axis=0)
        found = self.node("Tokenizer", rows, tokenexp=pattern, mark=0, mincharnum=1, pad_value="")
        padding = self.node("Expand", self.constant(""), self._one_column)
        return self.node("Concat", self.node("Slice", found, [0], [-1], [0]), padding, axis=1)

    def stack(self, *numbers: str) -> str:
        constants = set(self._known.values())
        spread = (
            self.node("Expand", x, self._one_column) if x in constants else x for x in numbers
        )
        return self.concatenate(*spread)

    def concatenate(self, *vectors: str) -> str:
        return self.node("Concat", *vectors, axis=1)

    def pick(self, vector: str, slots: np.ndarray) -> str:
        return self.node("Gather", vector, slots.astype(np.int64), axis=1)

    def first(self, vector: str) -> str:
        return self.pick(vector, np.array([0]))

    def sort(self, vector: str) -> str:
        length, outputs = self.node("Shape", vector, start=1), [next(self._names) for _ in range(2)]
        return self.node("TopK", vector, length, outputs=outputs, axis=1, largest=0)

    def total(self, vector: str) -> str:
        return self.node("ReduceSum", vector, [1])

    def greatest(self, vector: str) -> str:
        return self.node("ReduceMax", vector, [1])

    def argmax(self, vector: str) -> str:
        return self.node("Cast", self.node("ArgMax", vector, axis=1), to=_DOUBLE)

    def is_finite(self, vector: str) -> str:
        return self.node("Equal", self.total(self.node("Sub", vector, vector)), 0.0)

    def dot(self, vector: str, slots: np.ndarray, weights: np.ndarray) -> str:
        return self.node("MatMul", self.pick(vector, slots), weights)

    def walk(self, vector: str, forest: Forest) -> str:
        """Add up groups of trees. A tree of one leaf is a constant."""
        initial, is_leaf = forest.initial_scores.copy(), forest.jumps[forest.roots] == 0
        outputs = np.flatnonzero(is_leaf) % len(initial)
        np.add.at(initial, outputs, forest.values[forest.roots[is_leaf]])
        scores = self.node("Expand", initial, self._one_column)
        for trees, nodes in _groups(forest):
            scores = self.node("Add", scores, self._walk_group(vector, forest, trees, nodes))
        return scores

    def _walk_group(self, vector: str, forest: Forest, trees: np.ndarray, nodes: np.ndarray) -> str:
        """Score some trees, whose nodes are given with the tree of each.

        Each set becomes a column that is 0 where a row goes left. The operator has splits on sets,
        but ONNX Runtime copies a subtree for every member, which deep trees cannot afford.
        """
        is_leaf, numeric = forest.jumps[nodes] == 0, len(forest.thresholds)
        splits = nodes[~is_leaf]
        tests, by_split = np.unique(forest.tests[splits], return_inverse=True)
        compared = tests[tests < numeric]
        slots, columns = np.unique(forest.slots[compared], return_inverse=True)
        parts = [self.pick(vector, slots)] if len(slots) else []
        sets = tests[len(compared) :]
        for slot in np.unique(forest.slots[sets]):
            sides = [forest.sets[test - numeric] for test in sets[forest.slots[sets] == slot]]
            index = self.node("Cast", self.node("Gather", vector, slot, axis=1), to=_INTEGER)
            goes_right = self.node("Gather", ~np.column_stack(sides), index)
            parts.append(self.node("Cast", goes_right, to=_DOUBLE))
        set_columns = len(slots) + forest.slots[sets].argsort(kind="stable").argsort()

        def by_test(of_thresholds: np.ndarray, of_sets: np.ndarray) -> np.ndarray:
            return np.append(of_thresholds, of_sets)[by_split]

        # The operator numbers the splits and the leaves apart.
        numbers = np.where(is_leaf, is_leaf.cumsum(), (~is_leaf).cumsum()) - 1
        left = np.flatnonzero(~is_leaf) + 1
        right = left - 1 + forest.jumps[splits]
        zeros = np.zeros(len(sets), int)
        return self.node(
            "TreeEnsemble",
            self.concatenate(*parts),
            n_targets=len(forest.initial_scores),
            tree_roots=numbers[np.diff(trees, prepend=-1) != 0].tolist(),
            nodes_modes=np.zeros(len(splits), np.uint8),  # BRANCH_LEQ
            nodes_featureids=by_test(columns, set_columns).tolist(),
            nodes_splits=by_test(forest.thresholds[compared], zeros),
            nodes_missing_value_tracks_true=by_test(forest.missing_left[compared], zeros).tolist(),
            nodes_truenodeids=numbers[left].tolist(),
            nodes_trueleafs=is_leaf[left].astype(int).tolist(),
            nodes_falsenodeids=numbers[right].tolist(),
            nodes_falseleafs=is_leaf[right].astype(int).tolist(),
            leaf_targetids=(trees[is_leaf] % len(forest.initial_scores)).tolist(),
            leaf_weights=forest.values[nodes[is_leaf]],
        )


def _groups(forest: Forest) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the trees that have a split in groups: each node's tree, and the nodes."""
    sizes = np.diff(forest.roots, append=len(forest.jumps))
    trees = np.repeat(np.arange(len(sizes)), sizes)
    has_set = (forest.jumps > 0) & (forest.tests >= len(forest.thresholds))
    nodes = np.flatnonzero(sizes[trees] > 1)
    groups = (offsets_of(has_set)[forest.roots] // _GROUP_SETS)[trees[nodes]]
    for group in np.split(nodes, np.flatnonzero(np.diff(groups)) + 1):
        if len(group):
            yield trees[group], group

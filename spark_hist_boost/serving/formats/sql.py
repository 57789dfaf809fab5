"""Translating a formula into one Spark SQL statement, for MLlib's `SQLTransformer`.

Trees and vocabularies are not written as expressions, since Spark's analyser and its compiler take
far too long for those of a large model. They are *tables*: each is one string, which the optimiser
splits into a constant array, and which higher-order functions walk. So the statement has the same
few expressions for any number of trees.

A value that is used twice, or within a lambda, becomes a column of a *view*: a lateral table of one
row. The optimiser never copies those, as it does the expressions of nested selects, and streams
allow them. The analyser resolves each apart. With `LATERAL VIEW` they would share its limit of 100
passes, which Spark 3.5 soon reaches.

Names and categories are written in hexadecimal or Base64, unless they are plain words. Quoting
would not do: `${x}` and `__THIS__` are replaced even within quotes.
"""

import base64
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import numpy as np

from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.formats import terms
from spark_hist_boost.serving.formats.terms import Column, Forest, Formula, Term
from spark_hist_boost.serving.schema import Kind, in_words

MAX_LENGTH = 20_000_000  # characters; the JVM's JSON parser loads no longer string

_NAN = "double('NaN')"
_NUMBER_TYPES = "tinyint|smallint|int|bigint|float|double|decimal.*|boolean"
_VECTOR_TYPE = "struct<type:tinyint,size:int,indices:array<int>,values:array<double>>"
_MICROSECONDS = "double(CAST(CAST({} AS INTERVAL DAY TO SECOND) AS DECIMAL(19, 6)) * 1000000)"
# For each kind of column, these are a pattern of its types, and how it is read. No reading depends
# on the session's time zone.
_READINGS = {
    Kind.NUMBER: (_NUMBER_TYPES, "double({})"),
    Kind.TEXT: ("string.*|(var)?char.*", "string(binary(string({})))"),  # This drops a collation.
    Kind.DATE: ("date", "unix_date(date({})) * 86400D"),
    Kind.TIMESTAMP: ("timestamp", "unix_micros(timestamp({})) / 1e6"),
    Kind.TIMESTAMP_NTZ: (
        "timestamp_ntz",
        _MICROSECONDS.format("CAST({} AS TIMESTAMP_NTZ) - TIMESTAMP_NTZ'1970-01-01'") + " / 1e6",
    ),
    Kind.INTERVAL: ("interval (day|hour|minute|second).*", _MICROSECONDS + " / 1e6"),
    Kind.VECTOR: (f"{_VECTOR_TYPE}|array<({_NUMBER_TYPES})>", "string({})"),
}
_TEMPLATES = {
    "add": "({0} + {1})",
    "subtract": "({0} - {1})",
    "multiply": "({0} * {1})",
    "divide": "({0} / {1})",
    "negate": "negative({0})",
    "at_most": "({0} <= {1})",
    "is_nan": "isnan({0})",
    "where": "if({0}, {1}, {2})",
    "floor": "if(abs({0}) < 1e16, double(floor({0})), {0})",  # Spark's gives a bigint.
    "exp": "exp({0})",
    "to_float32": "double(float({0}))",
    "first": "{0}[0]",
    "sort": "sort_array({0})",
    "total": "aggregate({0}, 0D, (so_far, x) -> so_far + x)",
    "greatest": "array_max({0})",
    "argmax": "double(array_position({0}, array_max({0})) - 1)",
    "is_finite": "forall({0}, x -> abs(x) < double('Infinity'))",
}


def to_sql(formula: Formula) -> str:
    """Return a statement that adds the formula's outputs to the table `__THIS__`."""
    translation = _Translation()
    fields = ", ".join(f"{sql_text(name)}, {{{i}}}" for i, name in enumerate(formula.outputs))
    result = _Sql(f"named_struct({fields})", tuple(map(translation.of, formula.outputs.values())))
    statement = _statement(result)
    _check_length(len(statement))
    return statement


@dataclass(frozen=True, eq=False)
class _Sql:
    """An expression, with `{0}`, `{1}`, ... for its operands. Constants have no braces."""

    template: str
    operands: tuple["_Sql", ...] = ()
    looped: bool = False  # whether a lambda in the template reads the operands
    is_item: bool = False  # whether it reads the variable of a lambda around it
    is_constant: bool = False


def _statement(result: _Sql) -> str:
    """Write the expressions, with a column for each one that must be computed only once."""
    uses = Counter[_Sql]()

    @cache
    def count_uses(sql: _Sql) -> None:
        mentions = Counter(re.findall(r"\{(\d+)\}", sql.template))
        for place, operand in enumerate(sql.operands):
            uses[operand] += 2 if sql.looped or sql.is_item else mentions[str(place)]
            count_uses(operand)

    views: dict[int, list[str]] = defaultdict(list)

    @cache
    def write(sql: _Sql) -> tuple[str, int]:
        """Return the text, and the number of views that it needs."""
        operands = list(map(write, sql.operands))
        text = sql.template.format(*(text for text, _ in operands))
        view = max((views_needed for _, views_needed in operands), default=0)
        if uses[sql] < 2 or sql.is_item or sql.is_constant:
            return text, view
        name = f"v{len(views[view])}"
        views[view].append(f"'{name}', {text}")
        return f"step{view}.{name}", view + 1

    count_uses(result)
    outputs, _ = write(result)
    rows = {f"step{view}": f"named_struct({', '.join(views[view])})" for view in sorted(views)}
    rows["outputs"] = outputs
    lines = (f"LATERAL inline(array({row})) {name}" for name, row in rows.items())
    return ",\n".join(["SELECT given.*, outputs.* FROM __THIS__ AS given", *lines])


class _Translation:
    """The expressions of one formula. Each operation has a template, or a method of its name."""

    def __init__(self) -> None:
        self.of = cache(self._translate)
        self._stored_slots: dict[_Sql, _Sql] = {}  # by a column's values; null in a dense row
        self._length = 0  # of the tables so far

    def _translate(self, term: Term) -> _Sql:
        operands = tuple(map(self.of, term.operands))
        if template := _TEMPLATES.get(term.operation):
            return _Sql(template, operands, is_item=any(x.is_item for x in operands))
        return getattr(self, term.operation)(*operands, *term.data)

    def constant(self, value: Any) -> _Sql:
        if isinstance(value, np.ndarray):
            return _Sql(self._table(value), is_constant=True)
        text = sql_text(value) if isinstance(value, str) else sql_double(value)
        return _Sql(text, is_constant=True)

    def read(self, column: Column) -> _Sql:
        name, (types, reading) = _identifier(column.name), _READINGS[column.kind]
        wanted = "a vector or a numeric array" if column.width else in_words(column.kind)
        fault = sql_text(f"Column '{column.name}' must be {wanted} for this model, but has type ")
        value = (
            f"if(typeof({name}) RLIKE '^(void|{types})$', {reading.format(name)}, "
            f"raise_error({fault} || typeof({name})))"
        )
        if column.width:
            return self._read_vector(column, _Sql(value))
        return _Sql(value if column.kind is Kind.TEXT else f"coalesce({value}, {_NAN})")

    def _read_vector(self, column: Column, text: _Sql) -> _Sql:
        """Parse `[1.0, 2.0]` or `(9,[0,4],[1.0,2.0])`. SQL has no direct way into a vector."""
        brackets = sql_text(r"[()]|,?[\[\]]")
        parts = _Sql(f"split({{0}}, {brackets})", (text,))
        is_sparse = "startswith({0}, '(')"
        listed = "filter(split({1}[2], ','), x -> x != '')"
        slots = f"if({is_sparse}, CAST({listed} AS ARRAY<INT>), NULL)"
        # A float is written with the digits that only a float needs.
        is_float = f"typeof({_identifier(column.name)}) = 'array<float>'"
        number = (
            f"CASE WHEN x IN ('null', '') THEN {_NAN} WHEN x = 'true' THEN 1D "
            f"WHEN x = 'false' THEN 0D ELSE if({is_float}, double(float(x)), double(x)) END"
        )
        cells = f"split({{1}}[if({is_sparse}, 4, 1)], ', ?')"
        values = f"transform(if(contains({{0}}, '[]'), array(), {cells}), x -> {number})"
        found = _Sql(values, (text, parts))
        fits = f"if({is_sparse}, int({{1}}[1]), size({{2}})) = {column.width}"
        fault = f"Feature column '{column.name}' is null or not {column.width} wide in some rows."
        checked = self.require(_Sql(fits, (text, parts, found)), found, fault)
        self._stored_slots[checked] = _Sql(slots, (text, parts))
        return checked

    def require(self, condition: _Sql, value: _Sql, message: str) -> _Sql:
        return _Sql(f"if({{0}}, {{1}}, raise_error({sql_text(message)}))", (condition, value))

    def take(self, index: _Sql, values: np.ndarray) -> _Sql:
        return _Sql(f"{self._table(values)}[int({{0}})]", (index,))

    def look_up(self, key: _Sql, table: Mapping[Any, float]) -> _Sql:
        keys = sorted(table)  # Code points sort as their UTF-8 does.
        values = np.array([table[key] for key in keys], float)
        is_index = np.array_equal(values, np.arange(len(keys)))
        value = "double(i)" if is_index else f"{self._table(values)}[i]"
        if isinstance(keys[0], str):
            sorted_keys, key = self._words(keys, "BINARY"), _Sql("binary({0})", (key,))
        else:
            sorted_keys = self._table(np.array(keys, float))
        found = _search(len(keys), "{0}", f"if(sorted[i] = {{0}}, {value}, {_NAN})")
        return _Sql(_let({"sorted": sorted_keys}, found), (key,), looped=True)

    def step(self, number: _Sql, starts: np.ndarray, values: np.ndarray) -> _Sql:
        found = _search(len(starts), "{0}", f"{self._table(values)}[i]")
        return _Sql(_let({"sorted": self._table(starts)}, found), (number,), looped=True)

    def matches(self, text: _Sql, pattern: str) -> _Sql:
        whole = sql_text(rf"\A(?:{pattern})\z")
        return _Sql(f"rlike({{0}}, {whole})", (text,))

    def trim(self, text: _Sql, characters: str) -> _Sql:
        return _Sql(f"btrim({{0}}, {sql_text(characters)})", (text,))

    def rewrite(self, text: _Sql, joined: str, table: Mapping[str, str]) -> _Sql:
        keys = sorted(table)
        values = self._words([table[key] for key in keys], "STRING")
        found = _search(len(keys), "binary(x)", f"if(sorted[i] = binary(x), {values}[i], x)")
        pieces = f"regexp_extract_all({{0}}, {sql_text(terms.piece_pattern(joined))}, 0)"
        rewritten = f"array_join(transform({pieces}, x -> {found}), '')"
        return _Sql(_let({"sorted": self._words(keys, "BINARY")}, rewritten), (text,), looped=True)

    def stack(self, *numbers: _Sql) -> _Sql:
        return _Sql(f"array({_placeholders(len(numbers))})", numbers)

    def concatenate(self, *vectors: _Sql) -> _Sql:
        return _Sql(f"concat({_placeholders(len(vectors))})", vectors)

    def pick(self, vector: _Sql, slots: np.ndarray) -> _Sql:
        if vector not in self._stored_slots:
            return _Sql(f"transform({self._table(slots)}, i -> {{0}}[i])", (vector,), looped=True)
        stored = "coalesce(get({0}, int(array_position({1}, i)) - 1), 0D)"
        picked = f"transform({self._table(slots)}, i -> if({{1}} IS NULL, {{0}}[i], {stored}))"
        return _Sql(picked, (vector, self._stored_slots[vector]), looped=True)

    def item(self, place: int) -> _Sql:
        return _Sql(f"item{place}", is_item=True)

    def each(self, body: _Sql, *vectors: _Sql) -> _Sql:
        one, two = "transform({1}, item0 -> {0})", "zip_with({1}, {2}, (item0, item1) -> {0})"
        return _Sql(one if len(vectors) == 1 else two, (body, *vectors))

    def dot(self, vector: _Sql, slots: np.ndarray, weights: np.ndarray) -> _Sql:
        """Find each stored value's row of weights, so that a sparse row costs only its entries."""
        stored = self._stored_slots.get(vector, _Sql("CAST(NULL AS ARRAY<INT>)", is_constant=True))
        slot, outputs = "coalesce({1}[place], place)", weights.shape[1]
        row = _search(len(slots), slot, f"if(sorted[i] = {slot}, i, -1)")
        rows = _let({"sorted": self._table(slots)}, f"transform({{0}}, (x, place) -> {row})")
        product = f"if(i < 0, 0D, x * weights[i * {outputs} + output])"
        added = _TEMPLATES["total"].format(f"zip_with({{0}}, {{1}}, (x, i) -> {product})")
        scores = f"transform(sequence(0, {outputs - 1}), output -> {added})"
        found = _Sql(rows, (vector, stored), looped=True)
        template = _let({"weights": self._table(weights.ravel())}, scores)
        return _Sql(template, (vector, found), looped=True)

    def walk(self, vector: _Sql, forest: Forest) -> _Sql:
        """Add up the trees in their order, so that the scores have the bits of `transform`'s.

        A row takes as many steps in a tree as that is deep, and stays at a leaf that it reaches.
        """
        outputs, initial = len(forest.initial_scores), self._table(forest.initial_scores)
        if not len(forest.roots):
            return _Sql(initial)
        # Spark sorts NaN last, so it goes right. Where it must go left, a second copy has -inf.
        vector = _Sql("concat({0}, transform({0}, x -> nanvl(x, double('-Infinity'))))", (vector,))
        numeric, slots = len(forest.thresholds), forest.slots.copy()
        slots[:numeric] += forest.width * forest.missing_left
        # A set is the bits of whole words, and its first word's place stands for its threshold.
        words = [_as_words(sides) for sides in forest.sets]
        bounds = np.append(forest.thresholds, offsets_of(np.array(list(map(len, words)), int)))
        value, bound = "{0}[slots[tests[node]]]", "bounds[tests[node]]"
        goes_left = f"{value} <= {bound}"
        if words:
            word = f"{self._table(np.concatenate(words))}[int({bound} + {value} / 64)]"
            is_member = f"shiftright({word}, int({value})) & 1L = 1L"  # Shifts are modulo 64.
            goes_left = f"if(tests[node] < {numeric}, {goes_left}, {is_member})"
        child = f"if(jumps[node] = 0, node, node + if({goes_left}, 1, jumps[node]))"

        # In place of a test, a leaf has its number within its tree, which is short to write.
        is_leaf = forest.jumps == 0
        leaves_before = offsets_of(is_leaf)
        first_leaves = leaves_before[forest.roots]
        sizes = np.diff(forest.roots, append=len(is_leaf))
        numbers = leaves_before[:-1] - np.repeat(first_leaves, sizes)
        leaf = f"{self._table(first_leaves)}[tree] + tests[node]"
        tree_value = (
            f"aggregate(array_repeat(0, {self._table(forest.depths)}[tree]), "
            f"{self._table(forest.roots)}[tree], (node, level) -> {child}, "
            f"node -> {self._table(forest.values[is_leaf])}[{leaf}])"
        )
        trees = f"sequence(output, {len(forest.roots) - 1}, {outputs})"
        score = f"aggregate({trees}, initial, (score, tree) -> score + {tree_value})"
        tables = {
            "jumps": self._table(forest.jumps),
            "tests": self._table(np.where(is_leaf, numbers, forest.tests)),
            "slots": self._table(np.append(slots, 0)),
            "bounds": self._table(bounds),
        }
        scores = f"transform({initial}, (initial, output) -> {score})"
        return _Sql(_let(tables, scores), (vector,), looped=True)

    def _table(self, values: np.ndarray) -> str:
        """Write one or more numbers as a constant array."""
        _check_length(self._length + 2 * len(values))
        if values.dtype.kind == "f":
            kind, text = "DOUBLE", ",".join(map(repr, values.tolist())).replace(".0,", ",")
        else:
            kind = "BIGINT" if values.dtype == np.uint64 else "INT"
            text = ",".join(map(str, values.astype(np.int64).tolist()))
        self._length += len(text)
        return f"CAST(split('{text}', ',') AS ARRAY<{kind}>)"

    def _words(self, words: Sequence[str], kind: str) -> str:
        """Write one or more strings as a constant array, parted by a character that none has."""
        characters = set("".join(words))
        separator = next(c for c in map(chr, count(1)) if c not in characters)
        text = base64.b64encode(separator.join(words).encode()).decode()
        self._length += len(text)
        pattern = sql_text(terms.escaped(separator))
        return f"CAST(split(string(unbase64('{text}')), {pattern}) AS ARRAY<{kind}>)"


def _let(tables: Mapping[str, str], body: str) -> str:
    """Name tables within an expression, so that each is written once. No row copies them."""
    for name, table in tables.items():
        body = f"transform(array({table}), {name} -> {body})[0]"
    return body


def _search(length: int, value: str, result: str) -> str:
    """Find the last `i` at which the table `sorted` is at most the value, or 0, for `result`."""
    strides = ", ".join(map(str, terms.halves(length) or [0]))
    further = f"if(sorted[i + stride] <= {value}, i + stride, i)"
    return f"aggregate(array({strides}), 0, (i, stride) -> {further}, i -> {result})"


def _as_words(bits: np.ndarray) -> np.ndarray:
    packed = np.packbits(bits, bitorder="little").tobytes()
    return np.frombuffer(packed + bytes(-len(packed) % 8), "<u8")


def _placeholders(number: int) -> str:
    return ", ".join(f"{{{place}}}" for place in range(number))


def sql_double(value: float) -> str:
    return f"{float(value)!r}D" if np.isfinite(value) else f"double('{value}')"


def sql_text(text: str) -> str:
    """Write a string so that no setting of the parser can change it."""
    is_plain = re.fullmatch(r"[\w .`]*", text, re.ASCII) and "__THIS__" not in text
    return f"'{text}'" if is_plain else f"string(X'{text.encode().hex()}')"


def _identifier(name: str) -> str:
    return f"IDENTIFIER({sql_text('given.`' + name.replace('`', '``') + '`')})"


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise InputError(
            f"The model is too large for SQL: Spark loads a statement of at most {MAX_LENGTH:,} "
            "characters, which hold about 500,000 leaves or 400,000 categories. Use toONNX."
        )

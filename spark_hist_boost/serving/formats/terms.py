"""The operations in which a model's formula is written. SQL and ONNX can both do each of them.

A term has a value for each row: a float64, a truth value, a string, or a vector of float64. A
missing number is NaN. The only comparisons are `at_most` and `is_nan`, since Spark orders NaN above
all numbers while ONNX leaves it unordered, and those two mean the same in both.

Terms are equal only to themselves. A translation computes each once, however often it is used.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from spark_hist_boost.data.features import PLAIN
from spark_hist_boost.serving.schema import Kind

_LEAST_EXPONENT, _GREATEST_EXPONENT = -708.0, 709.0


@dataclass(frozen=True, eq=False)
class Term:
    """An operation, named as its function below is, on other terms and on constant `data`."""

    operation: str
    operands: tuple["Term", ...] = ()
    data: tuple[Any, ...] = ()

    def __add__(self, other: "Operand") -> "Term":
        return _apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Term":
        return _apply("subtract", self, other)

    def __mul__(self, other: "Operand") -> "Term":
        return _apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Term":
        """Divide. Spark refuses a divisor of 0, unless a `where` discards the quotient."""
        return _apply("divide", self, other)

    def __neg__(self) -> "Term":
        return _apply("negate", self)


Operand: TypeAlias = Term | float | str | np.ndarray  # Any but a term is the same for all rows.


class Column(NamedTuple):
    """A raw column that a formula reads."""

    name: str
    kind: Kind
    width: int = PLAIN


class Formula(NamedTuple):
    """All of a model's raw columns, and its outputs by name."""

    columns: list[Column]
    outputs: dict[str, Term]
    widths: dict[str, int]  # by output: a vector's length, or PLAIN


def _apply(operation: str, *operands: Operand, data: tuple[Any, ...] = ()) -> Term:
    terms = (x if isinstance(x, Term) else Term("constant", (), (x,)) for x in operands)
    return Term(operation, tuple(terms), data)


def read(column: Column) -> Term:
    """Read a column. Times are seconds since 1970.

    A column of vectors may be sparse, and goes only to `pick`, `dot` and `is_finite`.
    """
    return _apply("read", data=(column,))


def at_most(number: Term, bound: Term | float) -> Term:
    """Compare with a bound that is not NaN. This is false for NaN."""
    return _apply("at_most", number, bound)


def is_nan(number: Term) -> Term:
    return _apply("is_nan", number)


def where(condition: Term, if_true: Operand, if_false: Operand) -> Term:
    return _apply("where", condition, if_true, if_false)


def minimum(number: Term, other: Term | float) -> Term:
    """Return the lesser of two numbers, neither of which is NaN."""
    return where(at_most(number, other), number, other)


def maximum(number: Term, other: Term | float) -> Term:
    return where(at_most(number, other), other, number)


def or_else(number: Term, other: Operand) -> Term:
    """Replace NaN."""
    return where(is_nan(number), other, number)


def require(condition: Term, value: Term, message: str) -> Term:
    """Return a number or a vector, but fail with the message if any row lacks the condition."""
    return _apply("require", condition, value, data=(message,))


def floor(number: Term) -> Term:
    return _apply("floor", number)


def exp(number: Term) -> Term:
    return _apply("exp", number)


def any_exp(number: Term) -> Term:
    """Return 0 and infinity where `losses/elementary.py` does."""
    finite = where(at_most(-number, -_LEAST_EXPONENT), exp(number), 0.0)
    return where(at_most(number, _GREATEST_EXPONENT), finite, np.inf)


def to_float32(number: Term) -> Term:
    """Round to the nearest float32."""
    return _apply("to_float32", number)


def take(index: Term, values: np.ndarray) -> Term:
    """Return `values[index]`."""
    return _apply("take", index, data=(values,))


def look_up(key: Term, table: Mapping[Any, float]) -> Term:
    """Return the table's number for a string or a number, or NaN. The table is not empty."""
    return _apply("look_up", key, data=(table,))


def step(number: Term, starts: np.ndarray, values: np.ndarray) -> Term:
    """Return the value of the last of the ascending `starts` that is reached, or else the first."""
    return _apply("step", number, data=(starts, values))


def halves(count: int) -> list[int]:
    """Return the strides of a binary search that starts at 0, and never leaves `count` items."""
    strides = []
    while count > 1:
        strides.append(count // 2)
        count -= strides[-1]
    return strides


def matches(text: Term, pattern: str) -> Term:
    """Return whether the whole text matches a pattern, which Java and RE2 must read alike."""
    return _apply("matches", text, data=(pattern,))


def trim(text: Term, characters: str) -> Term:
    return _apply("trim", text, data=(characters,))


def rewrite(text: Term, joined: str, table: Mapping[str, str]) -> Term:
    """Replace the pieces of a text that the table has. None is replaced by "".

    A piece is a run of the characters in `joined`, or any other character.
    """
    return _apply("rewrite", text, data=(joined, table))


def escaped(text: str) -> str:
    """Write characters so that they stand for themselves in a pattern."""
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def piece_pattern(joined: str) -> str:
    """Return the pattern of one piece in `rewrite`."""
    return f"(?s)[{escaped(joined)}]+|." if joined else "(?s)."


def stack(numbers: Sequence[Operand]) -> Term:
    """Make a vector of one or more numbers."""
    return _apply("stack", *numbers)


def concatenate(vectors: Sequence[Term]) -> Term:
    return vectors[0] if len(vectors) == 1 else _apply("concatenate", *vectors)


def pick(vector: Term, slots: np.ndarray) -> Term:
    """Return a vector of the values in these slots."""
    return _apply("pick", vector, data=(slots,))


def first(vector: Term) -> Term:
    return _apply("first", vector)


def at(vector: Term, slot: int) -> Term:
    return first(pick(vector, np.array([slot])))


def sort(vector: Term) -> Term:
    """Return a vector without NaN in ascending order."""
    return _apply("sort", vector)


def each(function: Callable[..., Term], *vectors: Operand) -> Term:
    """Apply a function of numbers to each slot of one or two vectors. It may not call `each`."""
    items = [Term("item", (), (place,)) for place in range(len(vectors))]
    return _apply("each", function(*items), *vectors)


def total(vector: Term) -> Term:
    return _apply("total", vector)


def greatest(vector: Term) -> Term:
    return _apply("greatest", vector)


def argmax(vector: Term) -> Term:
    """Return the index of the first greatest value."""
    return _apply("argmax", vector)


def is_finite(vector: Term) -> Term:
    """Return whether no value of a vector is NaN or infinite."""
    return _apply("is_finite", vector)


def dot(vector: Term, slots: np.ndarray, weights: np.ndarray) -> Term:
    """Multiply the values in one or more ascending slots by a matrix (slots, outputs)."""
    return _apply("dot", vector, data=(slots, weights))


class Forest(NamedTuple):
    """Trees over the slots of one vector. Each is in preorder, so a left child follows its parent.

    Splits share their *tests*. Those with a threshold come first, and those with a set after them.
    """

    initial_scores: np.ndarray  # A tree adds to the output `tree % len(initial_scores)`.
    width: int  # of the vector
    roots: np.ndarray  # by tree
    depths: np.ndarray  # by tree
    jumps: np.ndarray  # by node: how much further its right child lies, or 0 for a leaf
    values: np.ndarray  # by node
    tests: np.ndarray  # by node; it means nothing for a leaf
    slots: np.ndarray  # by test
    thresholds: np.ndarray  # Values up to and including it go left.
    missing_left: np.ndarray  # for each threshold, whether NaN goes left
    sets: list[np.ndarray]  # for each whole number that the slot can hold, whether it goes left


def walk(vector: Term, forest: Forest) -> Term:
    """Return a vector of the forest's scores."""
    return _apply("walk", vector, data=(forest,))

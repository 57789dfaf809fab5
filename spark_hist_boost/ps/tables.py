"""Tables of parameters, the servers that hold them, and their saved form.

Each server holds one range of every table's keys. A message carries some rows of a table NAME as
`NAME.keys` (ascending) and `NAME.values`. Pushes that are to be averaged also have `NAME.counts`:
how many shards pushed to each key.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.collective.message import Message, under_prefix, with_prefix
from spark_hist_boost.collective.roles import DIVIDED, Reducer
from spark_hist_boost.data.arrays import union

KEYS, VALUES, COUNTS = "keys", "values", "counts"

# These prefixes start with a slash, which no table's name can.
REPORT = "/report"  # what shards and servers tell the learner; it is summed over them
READ = "/read"  # the tables that the learner wants, and in a reply their rows as NAME.FIRST_KEY

Span = tuple[Fraction, Fraction]  # a range of every table's keys, as shares of their number
ALL_KEYS = Fraction(0), Fraction(1)

# A saved value is in the column "whole" if its table holds integers, and otherwise in "real".
_SAVED_SCHEMA = pa.schema(
    {"table": pa.string(), "place": pa.int64(), "whole": pa.int64(), "real": pa.float64()}
)


@dataclass(frozen=True)
class Table:
    """The declaration of a table, without its values."""

    shape: tuple[int, ...]  # (keys,) or (keys, columns)
    dtype: str = "float64"
    averaged: bool = False  # whether the shards' pushes to a key are averaged, rather than summed

    @property
    def key_type(self) -> type[np.signedinteger]:
        return np.int32 if self.shape[0] < 2**31 else np.int64

    def zeros(self, rows: int) -> np.ndarray:
        return np.zeros((rows, *self.shape[1:]), self.dtype)

    def keys_in(self, span: Span) -> range:
        return range(*(self.shape[0] * edge.numerator // edge.denominator for edge in span))


class Server(Reducer):
    """Holds one range of each table's keys, serves fetches from it and applies pushes to it."""

    def __init__(self, tables: Mapping[str, Table], span: Span) -> None:
        self._keys = {name: table.keys_in(span) for name, table in tables.items()}
        self._rows = {name: table.zeros(len(self._keys[name])) for name, table in tables.items()}

    def serve(self, keys: Message) -> Message:
        """Return the fetched keys with their rows."""
        return keys | {
            f"{name}.{VALUES}": self._rows[name].take(self._indices(name, keys), axis=0)
            for name in tables_in(keys)
        }

    def reduce(self, request: Message, merged: Message) -> Message:
        """Apply all shards' pushes of a round, and pass their report on to the learner."""
        for name in tables_in(merged):
            pushed, rows = under_prefix(name, merged), self._rows[name]
            changes = (pushed[VALUES].T / pushed[COUNTS]).T if COUNTS in pushed else pushed[VALUES]
            add_rows(rows, self._indices(name, merged), changes.astype(rows.dtype, copy=False))
        return with_prefix(REPORT, under_prefix(REPORT, merged))

    def consult(self, message: Message) -> Message:
        """Store the rows that the learner writes, and return those that it reads."""
        written = under_prefix(DIVIDED, message)
        for name in tables_in(written):
            self._rows[name][self._indices(name, written)] = written[f"{name}.{VALUES}"]
        return {
            f"{READ}.{name}.{self._keys[name].start}": self._rows[name].copy()
            for name in under_prefix(READ, message)
            if self._keys[name]
        }

    def _spread(self, name: str, rows: Message) -> np.ndarray:
        """Return a new array with a message's rows of a table, and 0 for our other keys."""
        values = rows[f"{name}.{VALUES}"]
        if len(values) == len(self._keys[name]):
            return values.copy()
        spread = np.zeros_like(self._rows[name])
        spread[self._indices(name, rows)] = values
        return spread

    def _indices(self, name: str, rows: Message) -> np.ndarray:
        return rows[f"{name}.{KEYS}"] - self._keys[name].start


def tables_in(message: Message) -> list[str]:
    """Return the names of the tables of which a message carries rows or keys."""
    return [name.removesuffix(f".{KEYS}") for name in message if name.endswith(f".{KEYS}")]


def merge_tables(first: Message, second: Message) -> Message:
    """Return the rows of two messages, added up by table and key. Neither is changed."""
    merged: Message = {}
    for name in tables_in(first):
        rows = _merge_rows(under_prefix(name, first), under_prefix(name, second))
        merged |= with_prefix(name, rows)
    return merged


def _merge_rows(first: Message, second: Message) -> Message:
    if not (len(first[KEYS]) and len(second[KEYS])):
        return first if len(first[KEYS]) else second
    if np.array_equal(first[KEYS], second[KEYS]):
        return first | {name: first[name] + second[name] for name in first if name != KEYS}
    keys, first_indices, second_indices = union(first[KEYS], second[KEYS])
    merged = {KEYS: keys}
    for name in first.keys() - {KEYS}:
        merged[name] = rows = np.zeros((len(keys), *first[name].shape[1:]), first[name].dtype)
        _squeezed(rows)[first_indices] = _squeezed(first[name])
        add_rows(rows, second_indices, second[name])
    return merged


def add_rows(rows: np.ndarray, indices: np.ndarray, changes: np.ndarray) -> None:
    """Do `rows[indices] += changes`, where an index may repeat."""
    np.add.at(_squeezed(rows), indices, _squeezed(changes))


def tables_to_rows(
    tables: Mapping[str, Table], values: Mapping[str, np.ndarray]
) -> tuple[dict[str, Any], pa.Table]:
    """Return the saved form: the declarations as JSON, and a row for each value other than 0."""
    parts = [_SAVED_SCHEMA.empty_table()]
    for name, array in values.items():
        indices = np.flatnonzero(array)
        columns = {"table": pa.repeat(name, len(indices)), "place": indices}
        columns |= dict.fromkeys(["whole", "real"], pa.nulls(len(indices)))
        columns[_saved_column(array)] = array.flat[indices]
        parts.append(pa.table(columns).cast(_SAVED_SCHEMA))
    rows = pa.concat_tables(parts)
    return {"tables": {name: asdict(t) for name, t in tables.items()}, "values": len(rows)}, rows


def tables_from_rows(
    state: dict[str, Any], rows: pa.Table
) -> tuple[dict[str, Table], dict[str, np.ndarray]]:
    """Return the declarations and the values that `tables_to_rows` was given."""
    if len(rows) != state["values"]:
        raise ValueError("its values are not those that were saved")
    tables = {n: Table(**t | {"shape": tuple(t["shape"])}) for n, t in state["tables"].items()}
    values = {name: table.zeros(table.shape[0]) for name, table in tables.items()}
    for name, array in values.items():
        saved = rows.filter(pc.field("table") == name)
        array.flat[saved["place"].to_numpy()] = saved[_saved_column(array)].to_numpy()
    return tables, values


def _saved_column(array: np.ndarray) -> str:
    return "whole" if array.dtype.kind == "i" else "real"


def _squeezed(rows: np.ndarray) -> np.ndarray:
    """View a single column as a vector, which NumPy indexes several times faster."""
    return rows[:, 0] if rows.shape[1:] == (1,) else rows

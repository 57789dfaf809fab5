"""Tables of parameters, the servers that hold them, and their saved form.

Each server holds one range of every table's keys. A message carries some rows of a table NAME as
`NAME.keys` (ascending) and `NAME.values`. Pushes that are to be averaged also have `NAME.counts`:
how many shards pushed to each key. Values without keys are the whole table.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.collective.message import Message, under_prefix, with_prefix
from spark_hist_boost.collective.roles import Exchange, Reducer
from spark_hist_boost.data.arrays import union

KEYS, VALUES, COUNTS = "keys", "values", "counts"

# These prefixes start with a slash, which no table's name can.
REPORT = "/report"  # what shards tell the learner, through the servers
_READ = "/read"  # the tables that the learner wants to read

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

    def bounds(self, servers: int) -> list[int]:
        """Return each server's first key, and then the number of keys."""
        return [self.shape[0] * server // servers for server in range(servers + 1)]

    def split(self, rows: Message, servers: int) -> list[Message]:
        """Return each server's part of this table's arrays in a message."""
        bounds = self.bounds(servers)
        if KEYS in rows:
            bounds = rows[KEYS].searchsorted(np.array(bounds, rows[KEYS].dtype)).tolist()
        return [{name: array[a:b] for name, array in rows.items()} for a, b in pairwise(bounds)]


class Server(Reducer):
    """Holds one range of each table's keys, serves fetches from it and applies pushes to it."""

    def __init__(self, tables: Mapping[str, Table], rank: int, servers: int) -> None:
        self._first_key: dict[str, int] = {}
        self._rows: dict[str, np.ndarray] = {}
        for name, table in tables.items():
            start, stop = table.bounds(servers)[rank : rank + 2]
            self._first_key[name], self._rows[name] = start, table.zeros(stop - start)

    def serve(self, keys: Message) -> Message:
        """Return the fetched keys with their rows."""
        return keys | {
            f"{name}.{VALUES}": rows.take(keys[f"{name}.{KEYS}"] - self._first_key[name], axis=0)
            for name, rows in self._rows.items()
        }

    def reduce(self, request: Message, merged: Message) -> Message:
        """Apply all shards' pushes of a round, and pass their report on to the learner."""
        for name, rows in self._rows.items():
            pushed = under_prefix(name, merged)
            changes = (pushed[VALUES].T / pushed[COUNTS]).T if COUNTS in pushed else pushed[VALUES]
            indices = pushed[KEYS] - self._first_key[name]
            add_rows(rows, indices, changes.astype(rows.dtype, copy=False))
        return with_prefix(REPORT, under_prefix(REPORT, merged))

    def consult(self, part: Message) -> Message:
        """Carry out this server's part of `read_tables` or `write_tables`."""
        reply = {f"{name}.{VALUES}": self._rows[name].copy() for name in under_prefix(_READ, part)}
        for name, rows in self._rows.items():
            if f"{name}.{VALUES}" in part:
                rows[:] = part[f"{name}.{VALUES}"]
        return reply


def write_tables(exchange: Exchange, values: Mapping[str, np.ndarray]) -> None:
    """Overwrite whole tables on the servers, from the driver."""
    exchange.consult({f"{name}.{VALUES}": array for name, array in values.items()})


def read_tables(exchange: Exchange, *names: str) -> dict[str, np.ndarray]:
    """Copy whole tables from the servers to the driver."""
    reply = exchange.consult(with_prefix(_READ, dict.fromkeys(names, np.empty(0))))
    return {name: reply[f"{name}.{VALUES}"] for name in names}


def merge_rows(first: Message, second: Message) -> Message:
    """Return the rows of two messages about one table, added up where their keys agree."""
    if not (len(first[KEYS]) and len(second[KEYS])):
        return first if len(first[KEYS]) else second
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

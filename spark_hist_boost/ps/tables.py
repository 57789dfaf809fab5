"""Tables as plain JSON and one Arrow table, with a row for each value other than 0.

Tables of parameters, and the messages that carry some of their rows.

For each table, a message has `NAME.keys` (ascending), and may have `NAME.values` and `NAME.counts`
(how many shards pushed to the key) with a row for each key. Each server has one range of the keys.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.collective.message import Message
from spark_hist_boost.data.arrays import union

KEYS, VALUES, COUNTS = "keys", "values", "counts"


@dataclass(frozen=True)
class Table:
    shape: tuple[int, ...]  # (keys,) or (keys, columns)
    dtype: str = "float64"
    averaged: bool = False  # whether the shards' pushes to a key are averaged, rather than summed

    @property
    def key_type(self) -> type[np.signedinteger]:
        return np.int32 if self.shape[0] < 2**31 else np.int64

    def bounds(self, shares: int) -> list[int]:
        return [self.shape[0] * share // shares for share in range(shares + 1)]

    def zeros(self, rows: int) -> np.ndarray:
        return np.zeros((rows, *self.shape[1:]), self.dtype)


def merge_rows(first: Message, second: Message) -> Message:
    """Of one table, without its name: the rows of both, added where keys agree."""
    if not (len(first[KEYS]) and len(second[KEYS])):
        return first if len(first[KEYS]) else second
    keys, first_places, second_places = union(first[KEYS], second[KEYS])
    merged = {KEYS: keys}
    for name in first.keys() - {KEYS}:
        merged[name] = rows = np.zeros((len(keys), *first[name].shape[1:]), first[name].dtype)
        flat(rows)[first_places] = flat(first[name])
        add_rows(rows, second_places, second[name])
    return merged


def flat(rows: np.ndarray) -> np.ndarray:
    """A view that NumPy indexes several times faster, where rows have one column."""
    return rows[:, 0] if rows.shape[1:] == (1,) else rows


def add_rows(rows: np.ndarray, places: np.ndarray, changes: np.ndarray) -> None:
    np.add.at(flat(rows), places, flat(changes))


def cut_rows(table: Table, rows: Message, shares: int) -> list[Message]:
    """Without keys, `rows` is the whole table."""
    bounds = table.bounds(shares)
    if KEYS in rows:
        bounds = rows[KEYS].searchsorted(np.array(bounds, rows[KEYS].dtype)).tolist()
    return [
        {name: array[bounds[share] : bounds[share + 1]] for name, array in rows.items()}
        for share in range(shares)
    ]


_SCHEMA = pa.schema(
    {"table": pa.string(), "place": pa.int64(), "whole": pa.int64(), "real": pa.float64()}
)


def tables_to_rows(
    tables: Mapping[str, Table], values: Mapping[str, np.ndarray]
) -> tuple[dict[str, Any], pa.Table]:
    parts = [_SCHEMA.empty_table()]
    for name, array in values.items():
        places = np.flatnonzero(array)
        columns = {"table": pa.repeat(name, len(places)), "place": places}
        columns |= dict.fromkeys(["whole", "real"], pa.nulls(len(places)))
        parts.append(pa.table(columns | {_column(array): array.flat[places]}).cast(_SCHEMA))
    rows = pa.concat_tables(parts)
    return {"tables": {name: asdict(t) for name, t in tables.items()}, "values": len(rows)}, rows


def tables_from(
    state: dict[str, Any], rows: pa.Table
) -> tuple[dict[str, Table], dict[str, np.ndarray]]:
    if len(rows) != state["values"]:
        raise ValueError("its values are not those that were saved")
    tables = {n: Table(**t | {"shape": tuple(t["shape"])}) for n, t in state["tables"].items()}
    values = {name: table.zeros(table.shape[0]) for name, table in tables.items()}
    for name, array in values.items():
        own = rows.filter(pc.field("table") == name)
        array.flat[own["place"].to_numpy()] = own[_column(array)].to_numpy()
    return tables, values


def _column(array: np.ndarray) -> str:
    return "whole" if array.dtype.kind == "i" else "real"

"""Tables of parameters, and the messages that carry some of their rows.

For each table, a message has `NAME.keys` (ascending), and may have `NAME.values` and `NAME.counts`
(how many shards pushed to the key) with a row for each key. Each server has one range of the keys.
"""

from dataclasses import dataclass

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.data.keys import union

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

"""What a step sees of the servers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from spark_hist_boost.collective.message import Message, under_prefix, with_prefix
from spark_hist_boost.data.arrays import distinct, is_set, numbered
from spark_hist_boost.errors import InputError
from spark_hist_boost.ps.tables import COUNTS, KEYS, VALUES, Table, add_rows


class Client:
    """One shard's copy of the rows that it fetched for a round, with its own pushes added."""

    def __init__(self, tables: Mapping[str, Table], fetched: Message, iteration: int) -> None:
        self.iteration = iteration
        self._tables, self._fetched = tables, fetched
        self._pushes: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {name: [] for name in tables}
        self._applied = dict.fromkeys(tables, 0)  # how many of the pushes are in the copy

    def fetch(self, **keys: ArrayLike) -> Any:
        """New arrays with a row for each key: one array for one table, else a tuple, in order."""
        found = [self._rows(name, self._checked(name, own)) for name, own in keys.items()]
        return found[0] if len(found) == 1 else tuple(found)

    def push(self, name: str, keys: ArrayLike, changes: ArrayLike) -> None:
        """Add a row of `changes` to each key's row. A key may come more than once."""
        keys = self._checked(name, keys)
        rows = self._tables[name].zeros(len(keys))
        try:
            np.copyto(rows, changes, casting="same_kind")
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The changes to '{name}' must be {rows.dtype} of shape {rows.shape}: {error}"
            ) from None
        self._pushes[name].append((keys.copy(), rows))

    def pushed(self) -> Message:
        message: Message = {}
        for name, table in self._tables.items():
            keys, changes = _summed(table, self._pushes[name])
            counts = {COUNTS: np.ones(len(keys), np.int32)} if table.averaged else {}
            message |= with_prefix(name, {KEYS: keys, VALUES: changes} | counts)
        return message

    def _checked(self, name: str, keys: ArrayLike) -> np.ndarray:
        if name not in self._tables:
            raise InputError(f"There is no table '{name}', only {', '.join(self._tables)}.")
        keys, size = np.asarray(keys), self._tables[name].shape[0]
        if keys.ndim != 1 or (len(keys) and keys.dtype.kind not in "iu"):
            kind = f"{keys.dtype} of shape {keys.shape}"
            raise InputError(f"The keys of '{name}' must be a list of integers, not {kind}.")
        for key in (keys.min(), keys.max()) if len(keys) else ():
            if not 0 <= key < size:
                raise InputError(f"'{name}' has the keys from 0 to {size - 1}, but not {key}.")
        return keys.astype(self._tables[name].key_type, copy=False)

    def _rows(self, name: str, keys: np.ndarray) -> np.ndarray:
        self._catch_up(name)
        held = under_prefix(name, self._fetched)
        if np.array_equal(keys, held[KEYS]):
            return held[VALUES].copy()
        places, found = _find(held[KEYS], keys)
        if not found.all():
            raise InputError(
                f"A step fetched key {keys[~found][0]} of '{name}' unannounced. A step must name "
                "all its keys in one call of fetch, and they must depend on the batch alone."
            )
        return held[VALUES].take(places, axis=0)

    def _catch_up(self, name: str) -> None:
        pushes, applied = self._pushes[name], self._applied[name]
        if pushes and not applied:  # until now, the array was shared with other shards
            self._fetched[f"{name}.{VALUES}"] = self._fetched[f"{name}.{VALUES}"].copy()
        held = under_prefix(name, self._fetched)
        for keys, changes in pushes[applied:]:
            places, found = _find(held[KEYS], keys)
            add_rows(held[VALUES], places[found], changes[found])
        self._applied[name] = len(pushes)


class KeysNamed(BaseException):
    """Ends a rehearsed step. It is no Exception, so that the step's own handlers let it pass."""


class Rehearsal(Client):
    """Runs a step as far as its fetch, to learn its keys."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        super().__init__(tables, {}, 0)
        self._named = {name: [np.empty(0, table.key_type)] for name, table in tables.items()}

    def fetch(self, **keys: ArrayLike) -> Any:
        for name, own in keys.items():
            own = self._checked(name, own)
            self._named[name].append(own)
        raise KeysNamed

    def named(self) -> Message:
        return {f"{n}.{KEYS}": distinct(np.concatenate(parts)) for n, parts in self._named.items()}


def _find(held: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each key's place among those held, and whether it is there."""
    places = held.searchsorted(keys)
    return places, held.take(places, mode="clip") == keys if len(held) else places < 0


def _summed(
    table: Table, pushes: list[tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    if not pushes:
        return np.empty(0, table.key_type), table.zeros(0)
    keys, changes = (
        pushes[0] if len(pushes) == 1 else map(np.concatenate, zip(*pushes, strict=True))
    )
    if is_set(keys):
        return keys, changes
    pushed, places = numbered(keys)
    sums = table.zeros(len(pushed))
    add_rows(sums, places, changes)
    return pushed, sums

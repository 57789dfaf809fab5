"""The rows that a model is explained on, read from Arrow batches and checked.

A batch has the feature columns first, and then columns that are named for their roles.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.arrays import run_bounds
from spark_hist_boost.data.features import Features, is_text, to_floats
from spark_hist_boost.data.matrix import taken_rows
from spark_hist_boost.data.packs import Packs, unpacked
from spark_hist_boost.data.rows import CENSOR, GROUP, LABEL, OFFSET, WEIGHT
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.conversion import Conversion

KEY = "key"  # int64: a hash of the row's content, which differs even between equal rows
BLOCK = "block"
_NOT_FEATURES = LABEL, CENSOR, WEIGHT, OFFSET, GROUP, KEY, BLOCK


@dataclass(frozen=True)
class Block:
    """Some rows. Those of a query lie together."""

    features: Features
    roles: Mapping[str, pa.Array]

    def __len__(self) -> int:
        return len(self.features)

    @property
    def weights(self) -> np.ndarray:
        return to_floats(self.roles[WEIGHT]) if WEIGHT in self.roles else np.ones(len(self))

    @property
    def offsets(self) -> np.ndarray | None:
        return to_floats(self.roles[OFFSET]) if OFFSET in self.roles else None

    @property
    def units(self) -> np.ndarray:
        """Where each query starts, or each row if there are none, and then the row count."""
        if GROUP in self.roles:
            return run_bounds(self.roles[GROUP].to_numpy())
        return np.arange(len(self) + 1)

    def rows(self, start: int, stop: int) -> "Block":
        roles = {role: values[start:stop] for role, values in self.roles.items()}
        return Block(self.features.rows(start, stop), roles)

    def donors(self) -> tuple[np.ndarray, Features]:
        """Return each row's donor, which is the next row by key, and the donors' features."""
        order = self.roles[KEY].to_numpy().argsort(kind="stable")
        donors = np.empty_like(order)
        donors[order] = np.roll(order, -1)
        text = {slot: values.take(donors) for slot, values in self.features.text.items()}
        numbers = taken_rows(self.features.numbers, donors)
        return donors, replace(self.features, numbers=numbers, text=text)


@dataclass(frozen=True)
class BlockReader:
    """The plan for reading batches."""

    conversion: Conversion
    packs: Packs
    columns: Mapping[str, str]  # by role, the user's name for its column

    def read(self, batch: pa.RecordBatch) -> Block:
        """Convert a batch, or raise an error that names a column with a bad value."""
        names = batch.schema.names
        roles = {name: batch[name] for name in names if name in _NOT_FEATURES}
        for role, name in self.columns.items():
            _check(role, name, roles[role])
        columns = [batch[name] for name in names if name not in roles]
        return Block(self.conversion.read(unpacked(columns, self.packs)), roles)

    def blocks(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Block]:
        """Yield each run of rows that have the same BLOCK, wherever the batches end."""
        pieces = (
            (batch[BLOCK][start].as_py(), batch[start:stop])
            for batch in batches
            for start, stop in pairwise(run_bounds(batch[BLOCK].to_numpy()).tolist())
        )
        for _, run in groupby(pieces, itemgetter(0)):
            yield self.read(pa.concat_batches([piece for _, piece in run]))


def _check(role: str, name: str, column: pa.Array) -> None:
    is_bad = column.null_count > 0
    if role != GROUP and not is_text(column):
        values = to_floats(column.flatten() if pa.types.is_nested(column.type) else column)
        is_bad |= not np.isfinite(values).all() or (role == WEIGHT and (values < 0).any())
    if is_bad:
        kinds = "null, negative, NaN or infinite" if role == WEIGHT else "null, NaN or infinite"
        fault = "null" if role == GROUP or is_text(column) else kinds
        raise InputError(f"{role.title()} column '{name}' is {fault} in some rows.")

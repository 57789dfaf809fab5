"""A user's own rows and step. The rows stay in Arrow, and a batch is a pandas DataFrame."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_hist_boost.collective.roles import Store
from spark_hist_boost.data.blocks import partition_rows
from spark_hist_boost.data.hashing import row_checksum_of
from spark_hist_boost.data.rows import rechunked
from spark_hist_boost.ps.client import Client
from spark_hist_boost.ps.learner import shuffled_order

Step = Callable[[pd.DataFrame, Client], float | None]


@dataclass(frozen=True)
class FrameBlock:
    rows: pa.RecordBatch
    hashes: np.ndarray

    @property
    def row_count(self) -> int:
        return len(self.hashes)

    @property
    def row_checksum(self) -> np.ndarray:
        return row_checksum_of(self.hashes)

    def hash_partition(self, hands: int, salt: int) -> list["FrameBlock"]:
        dealt = partition_rows(self.hashes, hands, salt)
        return [FrameBlock(self.rows.take(rows), self.hashes[rows]) for rows in dealt]


def read_frames(batches: Iterable[pa.RecordBatch]) -> Iterator[FrameBlock]:
    """The first column is each row's hash, as int64."""
    for batch in rechunked(batches):
        yield FrameBlock(batch.remove_column(0), batch[0].to_numpy().view(np.uint64))


class Size(NamedTuple):
    row_checksum: np.ndarray
    nbytes: int


class Measurer:
    def summarise(self, block: FrameBlock) -> Size:
        return Size(block.row_checksum, block.rows.nbytes)

    def merge(self, first: Size, second: Size) -> Size:
        return Size(first.row_checksum + second.row_checksum, first.nbytes + second.nbytes)


class _Frames:
    def __init__(self, stream: np.ndarray) -> None:
        self._table = pa.ipc.open_stream(pa.py_buffer(stream)).read_all()

    def __len__(self) -> int:
        return len(self._table)

    def batch(self, start: int, stop: int) -> pd.DataFrame:
        return self._table[start:stop].to_pandas(use_threads=False)


@dataclass(frozen=True)
class FrameAlgorithm:
    function: Step

    def lay_out(self, blocks: Iterable[FrameBlock], store: Store) -> None:
        table = pa.table({})
        if held := list(blocks):
            order = shuffled_order(np.concatenate([block.hashes for block in held]))
            table = pa.Table.from_batches([block.rows for block in held]).take(order)
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table)
        store["rows"] = np.frombuffer(stream.getvalue(), np.uint8)

    def batches(self, store: Store) -> _Frames:
        return _Frames(store["rows"])

    def step(self, batch: pd.DataFrame, servers: Client) -> float | None:
        return self.function(batch, servers)

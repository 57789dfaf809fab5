"""Runs a user's step on their own columns. Rows stay in Arrow, and a batch is a pandas frame."""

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
    """Some rows of the user's DataFrame, with a hash of each row's content."""

    rows: pa.RecordBatch
    hashes: np.ndarray

    @property
    def row_count(self) -> int:
        return len(self.hashes)

    @property
    def row_checksum(self) -> np.ndarray:
        return row_checksum_of(self.hashes)

    def hash_partition(self, parts: int, salt: int) -> list["FrameBlock"]:
        by_part = partition_rows(self.hashes, parts, salt)
        return [FrameBlock(self.rows.take(rows), self.hashes[rows]) for rows in by_part]


def read_frames(batches: Iterable[pa.RecordBatch]) -> Iterator[FrameBlock]:
    """Turn Arrow batches into blocks. Their first column is each row's hash, as int64."""
    for batch in rechunked(batches):
        yield FrameBlock(batch.remove_column(0), batch[0].to_numpy().view(np.uint64))


class Size(NamedTuple):
    row_checksum: np.ndarray
    nbytes: int


class SizeCollector:
    """Adds up the blocks' row checksums and bytes."""

    def summarise(self, block: FrameBlock) -> Size:
        return Size(block.row_checksum, block.rows.nbytes)

    def merge(self, first: Size, second: Size) -> Size:
        return Size(first.row_checksum + second.row_checksum, first.nbytes + second.nbytes)


@dataclass(frozen=True)
class FrameAlgorithm:
    """Stores a shard's rows shuffled, as an Arrow stream, and calls the user's step on them."""

    function: Step

    def lay_out(self, blocks: Iterable[FrameBlock], store: Store) -> None:
        table = pa.table({})
        if blocks := list(blocks):
            order = shuffled_order(np.concatenate([block.hashes for block in blocks]))
            table = pa.Table.from_batches([block.rows for block in blocks]).take(order)
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table)
        store["rows"] = np.frombuffer(stream.getvalue(), np.uint8)

    def load(self, store: Store) -> pa.Table:
        return pa.ipc.open_stream(pa.py_buffer(store["rows"])).read_all()

    def batch(self, rows: pa.Table, start: int, stop: int) -> pd.DataFrame:
        return rows[start:stop].to_pandas(use_threads=False)

    def step(self, batch: pd.DataFrame, servers: Client) -> float | None:
        return self.function(batch, servers)

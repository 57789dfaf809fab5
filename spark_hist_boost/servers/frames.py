"""A user's own rows and step. The rows stay in Arrow, and a batch is a pandas DataFrame."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_hist_boost.collective.roles import Store
from spark_hist_boost.data.blocks import dealt_rows
from spark_hist_boost.data.hashing import tally_of
from spark_hist_boost.data.rows import rechunked
from spark_hist_boost.servers.client import Client
from spark_hist_boost.servers.passes import shuffled_order

Step = Callable[[pd.DataFrame, Client], float | None]


@dataclass(frozen=True)
class FrameBlock:
    rows: pa.RecordBatch
    hashes: np.ndarray

    @property
    def row_count(self) -> int:
        return len(self.hashes)

    @property
    def tally(self) -> np.ndarray:
        return tally_of(self.hashes)

    def deal(self, hands: int, salt: int) -> list["FrameBlock"]:
        dealt = dealt_rows(self.hashes, hands, salt)
        return [FrameBlock(self.rows.take(rows), self.hashes[rows]) for rows in dealt]


def read_frames(batches: Iterable[pa.RecordBatch]) -> Iterator[FrameBlock]:
    """The first column is each row's hash, as int64."""
    for batch in rechunked(batches):
        yield FrameBlock(batch.remove_column(0), batch[0].to_numpy().view(np.uint64))


class Size(NamedTuple):
    tally: np.ndarray
    nbytes: int


class Measurer:
    def summarise(self, block: FrameBlock) -> Size:
        return Size(block.tally, block.rows.nbytes)

    def merge(self, first: Size, second: Size) -> Size:
        return Size(first.tally + second.tally, first.nbytes + second.nbytes)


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

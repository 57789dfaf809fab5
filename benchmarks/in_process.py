"""A workload with two classes, read and binned without Spark."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from spark_hist_boost.data.dataset import LocalDataset, Summariser, Summary, merged, summary_of
from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.rows import read_rows
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.trees.train.fitting import TrainingSet
from spark_hist_boost.trees.train.settings import TreeSettings


class InProcess(TrainingSet):
    """The training set of some Arrow batches, for the default `max_bins`."""

    rows: LocalDataset

    def __init__(self, batches: list[pa.RecordBatch], threads: int = 1) -> None:
        with ThreadPoolExecutor(threads) as pool:
            shares = pool.map(lambda n: list(read_rows(batches[n::threads])), range(threads))
        self.rows = _ThreadedDataset([chunk for share in shares for chunk in share], threads)
        super().__init__(self.rows, Schema(), ClassWeights, TreeSettings().max_bins)


@dataclass(frozen=True)
class _ThreadedDataset(LocalDataset):
    threads: int

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        shares = [self.chunks[n :: self.threads] for n in range(self.threads)]
        with ThreadPoolExecutor(self.threads) as pool:
            summaries = pool.map(partial(summary_of, summariser=summariser), shares)
        return merged(filter(None, summaries), summariser.merge)

"""A workload, read and binned without Spark."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from spark_hist_boost.data.binning import find_bins
from spark_hist_boost.data.dataset import LocalDataset, merged, summary_of
from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.rows import read_rows
from spark_hist_boost.data.stats import Profiler, Schema, StatsCollector
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.settings import TreeSettings

_DEFAULT = TreeSettings()


class InProcess:
    """The bins are those of the default settings."""

    def __init__(self, batches: list[pa.RecordBatch], threads: int = 1) -> None:
        collector = StatsCollector(Schema(), ClassWeights, Profiler((), _DEFAULT.max_bins))

        def read(share: int) -> tuple[list, Any]:
            chunks = list(read_rows(batches[share::threads]))
            return chunks, summary_of(chunks, collector)

        with ThreadPoolExecutor(threads) as pool:
            shares, summaries = zip(*pool.map(read, range(threads)), strict=True)
        self.rows = LocalDataset([chunk for share in shares for chunk in share])
        self.stats = collector.conclude(merged(filter(None, summaries), collector.merge))
        limits = _DEFAULT.max_bins, _DEFAULT.min_instances_per_node, _DEFAULT.category_smoothing
        self._bins = find_bins(self.rows, self.stats, Schema(), *limits)

    def learner(self, settings: TreeSettings) -> TreeLearner:
        target = Objective.of_classes([0.0, 1.0], (), self.rows, self.stats)
        return TreeLearner(settings, self.stats, self._bins, target)

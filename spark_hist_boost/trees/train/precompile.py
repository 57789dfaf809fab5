"""Fills a host's kernel cache while the rows are being read, by a tiny fit in a process of its own.

A thread would take the GIL from the reading task. The tiny fit has the kernels of dense numeric
data. Whoever first needs any other compiles it then, and nobody compiles one twice (`HostCache`).
"""

import gc
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.loop import train
from spark_hist_boost.compiled import cache_folder
from spark_hist_boost.data.binning import find_bins
from spark_hist_boost.data.dataset import LocalDataset
from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.rows import LABEL, read_rows
from spark_hist_boost.data.stats import Profiler, Schema, StatsCollector
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.settings import TreeSettings


def precompile() -> None:
    """Returns at once. Only a host's first call starts the process, which ends by itself."""
    with suppress(OSError):
        (cache_folder() / "precompiled").touch(exist_ok=False)
        streams: dict = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        process = subprocess.Popen([sys.executable, "-m", __name__], env=variables, **streams)
        threading.Thread(target=process.wait, daemon=True).start()


def read_while_compiling(read: Callable[[Iterator], Iterable], batches: Iterator) -> Iterable:
    precompile()
    return read(batches)


def _tiny_fit(precision: str) -> None:
    values, settings = np.arange(100.0), TreeSettings(max_iter=1, gradient_precision=precision)
    batch = pa.record_batch({"first": values, "second": -values, LABEL: values // 50})
    rows = LocalDataset([*read_rows([batch])] * 2)
    collector = StatsCollector(Schema(), ClassWeights, Profiler((), settings.max_bins))
    stats = collector.conclude(rows.aggregate(collector))
    bins = find_bins(rows, stats, Schema(), settings.max_bins, 1, 1)
    learner = TreeLearner(settings, stats, bins, Objective.of_classes([0.0, 1.0], (), rows, stats))
    transport = LocalTransport(rows.flat_map(learner.to_blocks), threads=2)
    train(learner, learner.strategy, lambda _: transport, stats.row_checksum)


if __name__ == "__main__":
    gc.disable()  # collecting would take a sixth of the time
    _tiny_fit("full")
    _tiny_fit("low")

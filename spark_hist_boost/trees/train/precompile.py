"""Fill a host's kernel cache while the rows are being read, by a tiny fit in a separate process.

A thread would take the GIL from the reading task. The tiny fit uses the kernels of dense numeric
data. Any other kernel is compiled by the first process that needs it, and only once on each host
(see `compiled.py`).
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
from spark_hist_boost.compiled import cache_folder
from spark_hist_boost.data.dataset import LocalDataset
from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.rows import LABEL, read_rows
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.trees.train.fitting import TrainingSet
from spark_hist_boost.trees.train.settings import TreeSettings


def precompile() -> None:
    """Start the process, unless this host already has, and return without waiting for it."""
    with suppress(OSError):
        (cache_folder() / "precompiled").touch(exist_ok=False)
        streams: dict = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        process = subprocess.Popen([sys.executable, "-m", __name__], env=variables, **streams)
        threading.Thread(target=process.wait, daemon=True).start()


def read_while_compiling(read: Callable[[Iterator], Iterable], batches: Iterator) -> Iterable:
    """Return `read(batches)`, after starting to precompile on the host of this task."""
    precompile()
    return read(batches)


def _tiny_fit(precision: str, unit: float) -> None:
    values = np.arange(100.0)
    batch = pa.record_batch({"first": values * unit, "second": -values, LABEL: values // 50})
    rows = LocalDataset([*read_rows([batch])] * 2)  # Two chunks also need the kernels that merge.
    settings = TreeSettings(max_iter=1, gradient_precision=precision)
    learner = TrainingSet(rows, Schema(), ClassWeights, settings.max_bins).learner(settings)
    learner.train(lambda _: LocalTransport(rows.flat_map(learner.to_blocks), threads=2))


if __name__ == "__main__":
    gc.disable()  # Collecting garbage would take a sixth of the time.
    _tiny_fit("full", 1.0)
    _tiny_fit("low", 0.1)  # These values do not fit float32, and so are kept as float64.

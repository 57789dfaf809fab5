"""Three parts of a fit on `dense`, each beside the same work with all that can be left out."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import add
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
from numba import uint64
from pyspark.sql import DataFrame
from pyspark.sql.functions import lit, unwrap_udt

from benchmarks import CORES, workloads
from benchmarks.races import CONTENDERS
from benchmarks.report import describe_machine, print_table
from benchmarks.session import local_spark
from spark_hist_boost.compiled import add_lanes, kernel
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.spark.dataset import CELL
from spark_hist_boost.spark.rounds import RepeatedJob
from spark_hist_boost.spark.session import pack, runner_for
from spark_hist_boost.trees.hist.batch import BUILDS, Batch
from spark_hist_boost.trees.hist.dense import aligned_zeros, building_step
from spark_hist_boost.trees.hist.layout import Packing
from spark_hist_boost.trees.hist.partition import FIELDS, START, STOP, NodeRows

COLUMNS = len(workloads.DENSE_FEATURES)
BINS = 255
STRIDE = 258  # as in the product's kernel
CACHED_ROWS = 256  # few enough for the first cache
NODE_SHARES = (1, 8, 64)  # a node has one row in so many
KERNEL_REPEATS = 21


def interleaved(calls: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Median seconds, after one call of each to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats + 1):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - started)
    return {name: median(own[1:]) for name, own in seconds.items()}


@kernel
def bare_updates(bins: np.ndarray, rows: int, cells: np.ndarray, lanes: tuple) -> None:
    """What no histogram can do without: for each byte of a row, a cell's load, add and store."""
    for row in range(uint64(rows)):
        values = bins[row % uint64(CACHED_ROWS)]
        for j in range(uint64(COLUMNS)):
            add_lanes(cells, (j * uint64(STRIDE) + uint64(values[j])) * uint64(len(lanes)), lanes)


def kernel_calls(rows: int, precision: str) -> dict[str, Any]:
    """The bare updates, then the nodes of each share. Every call visits all rows."""
    rng, in_words = np.random.default_rng(0), precision == "low"
    bins = rng.integers(BINS, size=(rows, COLUMNS), dtype=np.uint8)
    pairs = rng.integers(
        -(2**11), 2**11, size=(1, rows, 2), dtype=np.int32 if in_words else np.int64
    )
    starts = np.arange(COLUMNS + 1) * BINS
    lanes = (1,) if in_words else (1, 2, 3, 4)
    cells = aligned_zeros(COLUMNS * STRIDE * len(lanes))

    calls: dict[str, Any] = {precision: partial(bare_updates, bins, rows, cells, lanes)}
    for share in NODE_SHARES:
        node_of = rng.integers(share, size=rows)
        order = np.argsort(node_of, kind="stable").astype(np.uint32)[None]
        records, bounds = np.zeros((share, FIELDS), np.int64), offsets_of(np.bincount(node_of))
        records[:, START], records[:, STOP], batch = bounds[:-1], bounds[1:], Batch.empty(share, 3)
        batch.builds[:, 0], batch.sizes[BUILDS] = range(share), share
        built = np.zeros((share, starts[-1], 3), np.int64)
        work = NodeRows(order, records, pairs), batch, starts[None], built
        step = building_step(bins[None], Packing.of(starts), 0, work, in_words=in_words)
        calls[f"{precision} {share}"] = step
    return calls


def time_kernels(rows: int) -> list[list[str]]:
    """Nanoseconds a row. The precisions are interleaved too, so that they can be compared."""
    calls = {precision: kernel_calls(rows, precision) for precision in ("low", "full")}
    seconds = interleaved(calls["low"] | calls["full"], KERNEL_REPEATS)
    return [
        [precision, *(f"{seconds[name] / rows * 1e9:.1f}" for name in own)]
        for precision, own in calls.items()
    ]


def _drain(batches: Iterator) -> Iterator:
    for _ in batches:
        pass
    yield from ()


def hand_over(rows: DataFrame) -> None:
    """The bare values reach Python as Arrow, and nothing is done with them."""
    values = rows.select(unwrap_udt("features")["values"].alias("values"), "label")
    values.mapInArrow(_drain, "nothing int").collect()


def _answer(value: int, frames: Iterator) -> Iterator[pd.DataFrame]:
    return (pd.DataFrame({CELL: [pack(value)]}) for _ in frames)


def empty_rounds(stubs: DataFrame, rounds: int) -> None:
    """The job of a round under `jobs`, with nothing to compute or to carry."""
    with runner_for(local_spark()) as runner:
        job = RepeatedJob(runner, stubs, CORES, _answer, add)
        for _ in range(rounds):
            job(0)


def time_on_spark(scale: float, repeats: int) -> dict[str, float]:
    jobs = CONTENDERS["jobs"]
    rows = jobs.load(workloads.training_folder(scale))
    rounds = jobs.fit(rows, jobs.settings).summary.rounds
    stubs = local_spark().range(CORES, numPartitions=CORES).select(lit(1)).cache()
    calls: dict[str, Any] = {
        "handing the rows to Python": partial(hand_over, rows),
        f"{rounds} empty rounds": partial(empty_rounds, stubs, rounds),
        f"the fit under jobs, of {rounds} rounds": partial(jobs.fit, rows, jobs.settings),
    }
    return interleaved(calls, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="of the workload's rows")
    parser.add_argument("--repeats", type=int, default=3, help="of each figure on Spark")
    options = parser.parse_args()
    print(describe_machine())
    rows = workloads.training_rows(options.scale) // CORES
    header = ["precision", "bare updates, ns a row", *(f"nodes of 1/{n}" for n in NODE_SHARES)]
    print_table(header, time_kernels(rows))
    on_spark = time_on_spark(options.scale, options.repeats)
    print_table(["on Spark", "seconds"], ([name, f"{s:.2f}"] for name, s in on_spark.items()))


if __name__ == "__main__":
    main()

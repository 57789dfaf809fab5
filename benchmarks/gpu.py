"""Our GPU path against our CPU path and a peer, from host memory. It needs no PySpark."""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numba import cuda

from benchmarks import workloads
from benchmarks.in_process import InProcess
from benchmarks.report import print_table
from benchmarks.settings import Settings
from spark_hist_boost import quota
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.trees.cuda import histograms
from spark_hist_boost.trees.cuda.device import Workspace
from spark_hist_boost.trees.cuda.strategy import move_to_gpu
from spark_hist_boost.trees.model.describe import trees_table
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.settings import TreeSettings

CORES = quota.cpus()
WARM_UP_ROWS = 500_000  # enough for low precision, so that the kernels of the timed fit compile
ORDER_AND_PAIR_BYTES = 4 + 16


def fit_ours(table: pa.Table, trees: int, *, on_gpu: bool) -> TreeLearner:
    data = InProcess(table.to_batches(), CORES)
    learner = data.learner(TreeSettings(max_iter=trees))
    if on_gpu:
        move_to_gpu(learner, lambda: None)
    with ThreadPoolExecutor(CORES) as threads:
        parts = threads.map(lambda rows: list(learner.to_blocks(rows)), data.rows)
        blocks: list[Any] = [block for part in parts for block in part]
    transport = LocalTransport(blocks, 1 if on_gpu else CORES)
    learner.train(lambda _: transport)
    return learner


def peer(trees: int) -> Any:
    if find_spec("xgboost"):
        import xgboost

        if xgboost.build_info()["USE_CUDA"]:
            return xgboost.XGBClassifier(device="cuda", **Settings(trees).for_xgboost())
    from sklearn.ensemble import HistGradientBoostingClassifier

    return HistGradientBoostingClassifier(max_iter=trees, early_stopping=False)


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    started = time.monotonic()
    result = run()
    return time.monotonic() - started, result


def root_bytes_a_second(learner: TreeLearner, rows: int) -> float:
    """Each row's bins, place and pair count once, however many windows read them."""
    layout, random = learner.problem.layout, np.random.default_rng(0)
    bins = random.integers(0, layout.sizes(layout.dense), (rows, len(layout)), np.uint8)
    order, pairs = (
        np.arange(rows, dtype=np.uint32)[None],
        random.integers(1 << 38, size=(1, rows, 2)),
    )
    given = np.array([[0, 0, rows]]), layout.of_trees(1).starts[0]
    build = partial(
        histograms.build, Workspace(), *given, *map(cuda.to_device, (bins, order, pairs))
    )
    return rows * (len(layout) + ORDER_AND_PAIR_BYTES) / min(timed(build)[0] for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--scale", type=float, default=5.0)
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--bandwidth", type=float, default=3350, help="GB/s; default: an H100's")
    options = parser.parse_args()
    table, seconds, learners = pq.read_table(workloads.training_folder(options.scale)), {}, {}
    for name in ("cuda", "cpu"):
        fit = partial(fit_ours, on_gpu=name == "cuda")
        fit(table[:WARM_UP_ROWS], 1)
        seconds[name], learners[name] = timed(partial(fit, table, options.trees))
    x, y = np.column_stack([table[name] for name in workloads.DENSE_FEATURES]), table["label"]
    peer(1).fit(x[:WARM_UP_ROWS], np.array(y[:WARM_UP_ROWS]))
    other = peer(options.trees)
    seconds[type(other).__name__] = timed(partial(other.fit, x, np.array(y)))[0]
    rows = [[name, f"{own:.2f}", f"{own / seconds['cuda']:.2f}"] for name, own in seconds.items()]
    print_table([f"contender ({CORES} cores)", "fit, s", "against cuda"], rows)
    first, second = (trees_table(own.ensemble(), str) for own in learners.values())
    print(f"\nThe same model on both: {first.equals(second)}")
    rate = root_bytes_a_second(learners["cuda"], len(table)) / 1e9
    print(f"A root's histogram reads {rate:.0f} GB/s, {rate / options.bandwidth:.0%} of the card's")


if __name__ == "__main__":
    main()

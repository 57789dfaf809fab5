"""Data larger than memory: what mapped files cost, and how a fit's time grows with its rows.

memory  One worker without Spark, once with no limit and once in a control group whose limit is half
        the size of the bins. The limit covers Python itself and the cached files. The time is for
        laying the shard out and training, so it lacks the reading, which would be the same in both.
        The rows are copies of a workload's. It needs the right to make a memory control group.
rows    Whole fits on Spark, of some rows and of ten times as many, with the driver's peak memory.
"""

import argparse
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq

from benchmarks import BUILD, workloads
from benchmarks.report import describe_machine, print_table
from spark_hist_boost import quota
from spark_hist_boost.arena import Arena
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.roles import DictStore, ParallelStrategy
from spark_hist_boost.collective.worker import Worker
from spark_hist_boost.data.dataset import LocalDataset, Summariser, Summary, merged
from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.rows import read_rows
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.trees.model.describe import trees_table
from spark_hist_boost.trees.train.fitting import TrainingSet
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.settings import TreeSettings

MIB = 1 << 20


def compare_memory(name: str, limit: int, trees: int) -> list:
    """Return a row of the table: the same fit without a limit, and with one."""
    learner, blocks, copies = _repeated(name, 2 * limit, trees)
    _warm_up(name)
    with tempfile.NamedTemporaryFile(dir=BUILD) as file:
        pickle.dump((learner, blocks, copies), file)
        file.flush()
        free, limited = (_fit_in_child(file.name, own) for own in (None, limit))
    if not free["trees"].equals(limited["trees"]):
        raise SystemExit(f"The trees of {name} differ.")
    return [
        name,
        f"{learner.problem.rows:,}",
        f"{copies * _bin_bytes(blocks) / MIB:.0f}",
        limit // MIB,
        *(f"{fit['seconds']:.1f} ({fit['layout']:.1f})" for fit in (free, limited)),
        f"{limited['seconds'] / free['seconds']:.1f}x",
        f"{limited['read'] / MIB / trees:.0f}",
    ]


@dataclass(frozen=True)
class _Copies(LocalDataset):
    copies: int

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        once = pickle.dumps(super().aggregate(summariser))
        return merged((pickle.loads(once) for _ in range(self.copies)), summariser.merge)


def _repeated(
    name: str, bin_bytes: int, trees: int, **settings: Any
) -> tuple[TreeLearner, list, int]:
    """Return a learner, some blocks, and how many copies of them make that many bytes of bins."""
    if name == "broad":
        table = pq.read_table(workloads.training_folder(1, name))
        batches = table.select(range(201)).to_batches()  # 200 features, and the label
    else:
        batches = workloads.training_batches(0.25 if name == "dense" else 1, name)
    chunks, chosen = list(read_rows(batches)), TreeSettings(max_iter=trees, **settings)

    def learner_of(copies: int) -> TreeLearner:
        rows = _Copies(chunks, copies)
        return TrainingSet(rows, Schema(), ClassWeights, chosen.max_bins).learner(chosen)

    copies = -(
        -bin_bytes // _bin_bytes(LocalDataset(chunks).flat_map(learner_of(1).to_blocks).chunks)
    )
    learner = learner_of(copies)
    return learner, LocalDataset(chunks).flat_map(learner.to_blocks).chunks, copies


def _warm_up(name: str) -> None:
    """Compile the kernels of both fits, which the children then load."""
    for memory in quota.NO_LIMIT, 16 * MIB:
        learner, blocks, copies = _repeated(name, 1, trees=1, gradient_precision="low")
        _train(learner, _OneWorker(blocks * copies, memory))


def _bin_bytes(blocks: list) -> int:
    """Count the bins once, although a shard keeps them both by row and by column."""
    return sum(block.by_row["bins"].nbytes + block.by_entry["cells"].nbytes for block in blocks)


def _fit_in_child(path: str, limit: int | None) -> dict:
    with _memory_group(limit) if limit else nullcontext() as members:
        command = [sys.executable, "-m", __spec__.name, "--fit", path]
        join = (lambda: members.write_text(str(os.getpid()))) if members else None
        return pickle.loads(subprocess.check_output(command, preexec_fn=join))


@contextmanager
def _memory_group(limit: int) -> Iterator[Path]:
    """Make a control group within this process's own, and yield the file by which to join it."""
    parents = (group for group in quota.groups("memory") if (group / "memory.stat").exists())
    group = next(parents, Path("/sys/fs/cgroup")) / f"hist-boost-{os.getpid()}"
    try:
        group.mkdir()
    except OSError as error:
        raise SystemExit(f"Cannot make a memory control group: {error}") from None
    try:
        files = [
            path for name in ("max", "limit_in_bytes") for path in group.glob(f"memory.{name}")
        ]
        if not files:
            raise SystemExit(f"{group.parent} does not delegate its memory controller.")
        files[0].write_text(str(limit))
        yield group / "cgroup.procs"
    finally:
        group.rmdir()


class _OneWorker(LocalTransport):
    def __init__(self, blocks: list, memory: int) -> None:
        super().__init__(blocks)
        self._store = DictStore(Arena(memory, BUILD))

    def _build_workers(self, strategy: ParallelStrategy, count: int) -> list[Worker]:
        started = time.perf_counter()
        worker = Worker.build(strategy, self._blocks, [self._store])
        self.layout_seconds = time.perf_counter() - started
        return [worker]


def _fit(path: Path) -> dict:
    """Train with a worker that sizes itself by its container, as a task does."""
    learner, blocks, copies = pickle.loads(path.read_bytes())
    memory = quota.container_memory() - quota.memory_in_use()
    return _train(learner, _OneWorker(blocks * copies, memory))


def _train(learner: TreeLearner, transport: _OneWorker) -> dict:
    started = time.perf_counter()
    learner.train(lambda _: transport)
    return {
        "seconds": time.perf_counter() - started,
        "layout": transport.layout_seconds,
        "read": psutil.Process().io_counters().read_bytes,
        "trees": trees_table(learner.ensemble(), str),
    }


def compare_rows(scale: float, trees: int) -> list[list]:
    """Return rows of the table. The driver's peak memory is reset before each fit."""
    from benchmarks.session import local_spark
    from spark_hist_boost import HistBoostClassifier

    spark, table = local_spark(), []
    estimator = HistBoostClassifier(featuresCols=workloads.DENSE_FEATURES, maxIter=trees)
    for own in scale, scale, 10 * scale:  # The first fit warms Spark up.
        rows = spark.read.parquet(str(workloads.training_folder(own)))
        Path("/proc/self/clear_refs").write_text("5")
        started = time.perf_counter()
        summary = estimator.fit(rows).summary
        seconds = time.perf_counter() - started, summary.secondsByPhase["training"]
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
        figures = [summary.numRows, *seconds, peak / MIB, summary.bytesToDriver / MIB]
        table.append(figures)
    _, small, large = table
    ratios = [f"{many / few:.2f}x" for few, many in zip(small, large, strict=True)]
    return [*([f"{row[0]:,}", *(f"{x:.2f}" for x in row[1:])] for row in (small, large)), ratios]


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "--only",
        nargs="+",
        choices=["broad", "dense", "text", "rows"],
        default=["broad", "dense", "text", "rows"],
    )
    parser.add_argument("--limit-mib", type=int, default=640)
    parser.add_argument("--trees", type=int, default=10)
    parser.add_argument("--scale", type=float, default=0.5, help="of the smaller fit on Spark")
    parser.add_argument("--fit", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.fit:
        pickle.dump(_fit(options.fit), sys.stdout.buffer)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So the control group is removed.
    print(describe_machine())
    if names := [name for name in options.only if name != "rows"]:
        header = [
            "workload",
            "rows",
            "bins, MiB",
            "limit, MiB",
            "no limit, s (layout)",
            "limited, s (layout)",
            "ratio",
            "MiB read a tree",
        ]
        print_table(
            header, [compare_memory(name, options.limit_mib * MIB, options.trees) for name in names]
        )
    if "rows" in options.only:
        header = ["rows", "fit, s", "training, s", "driver's Python, MiB", "to the driver, MiB"]
        print_table(header, compare_rows(options.scale, options.trees))


if __name__ == "__main__":
    main()

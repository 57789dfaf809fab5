"""A fit on `dense` in a classic session, without a port on its driver, and over Spark Connect.

All use one JVM, which also serves Connect on loopback. The trials are interleaved.
"""

import argparse
import multiprocessing
import socket
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession

from benchmarks import session, workloads
from benchmarks.report import describe_machine, print_table
from spark_hist_boost import HistBoostClassifier

_LISTENS = "spark.histBoost.listenOnDriver"


@cache
def rows_in(folder: Path, remote: str) -> DataFrame:
    spark = SparkSession.builder.remote(remote).getOrCreate() if remote else session.local_spark()
    return spark.read.parquet(str(folder))


def timed_fit(folder: Path, trees: int, remote: str = "", *, listens: bool = True) -> float:
    rows = rows_in(folder, remote)
    rows.sparkSession.conf.set(_LISTENS, listens)
    estimator = HistBoostClassifier(featuresCols=workloads.DENSE_FEATURES, maxIter=trees)
    started = time.monotonic()
    if (used := estimator.fit(rows).summary.transports) != ["resident"]:
        raise RuntimeError(f"the fit used {used}")
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.connect", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for setting in (
        "spark.plugins=org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address=127.0.0.1",
        f"spark.connect.grpc.binding.port={port}",
    ):
        session.SPARK_ARGUMENTS += ["--conf", setting]
    work = workloads.training_folder(options.scale), options.trees
    # A process has either a classic session or a remote one.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        ways = {
            "classic": lambda: timed_fit(*work),
            "classic, with no port on the driver": lambda: timed_fit(*work, listens=False),
            "Connect": lambda: client.submit(timed_fit, *work, f"sc://127.0.0.1:{port}").result(),
        }
        trials = [[way() for way in ways.values()] for _ in range(options.repeats + 1)]
    medians = list(map(statistics.median, zip(*trials[1:], strict=True)))  # The first warms up.
    print(describe_machine())
    rows = [[n, f"{s:.1f}", f"{s / medians[0]:.2f}"] for n, s in zip(ways, medians, strict=True)]
    print_table(["session", "fit, s", "against classic"], rows)


if __name__ == "__main__":
    main()

"""What logistic regression costs the driver as the features grow: memory, bytes and time.

Memory is the peak of what Python and NumPy have allocated on the driver, in the fit that warms up.
A second fit is timed.
"""

import argparse
import logging
import time
import tracemalloc

from pyspark.sql import DataFrame

from benchmarks import CORES, workloads
from benchmarks.frames import cached_vectors
from benchmarks.report import describe_machine, print_table
from spark_hist_boost import FetchPushLogisticRegression
from spark_hist_boost.progress import logger

CASES = ["dense:0.1", "text:1", "clicks:0.1", "clicks:0.3", "clicks:1"]
HEADER = ["workload", "features in use", "MB, whole fit", "MB, iterations", "MB to the driver"]
HEADER += ["rounds", "objective", "fit, s", "iterations, s"]


class Iterations(logging.Handler):
    """Notes the time at each iteration, and the peak of memory since the one before."""

    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []
        self.peaks: list[int] = []

    def emit(self, record: logging.LogRecord) -> None:
        if (progress := getattr(record, "progress", None)) and progress.total:
            self.times.append(time.perf_counter())
            self.peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.reset_peak()


def measure(estimator: FetchPushLogisticRegression, rows: DataFrame) -> list[object]:
    traced, timed = Iterations(), Iterations()
    logger.handlers = [traced]
    tracemalloc.start()
    estimator.fit(rows)
    peak = max(*traced.peaks, tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    logger.handlers, started = [timed], time.perf_counter()
    model = estimator.fit(rows)
    seconds = time.perf_counter() - started, timed.times[-1] - timed.times[0]
    summary = model.summary
    return [
        f"{model.coefficients.numNonzeros():,}",
        *(f"{size / 1e6:.1f}" for size in (peak, max(traced.peaks[1:]), summary.bytesToDriver)),
        summary.rounds,
        f"{summary.objectiveHistory[-1]:.7f}",
        *(f"{each:.2f}" for each in seconds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.servers", description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="WORKLOAD:SHARE_OF_ITS_ROWS")
    parser.add_argument("--solver", default="l-bfgs")
    parser.add_argument("--execution", default="resident")
    parser.add_argument("--iterations", type=int, default=100)
    options = parser.parse_args()
    params = {"solver": options.solver, "execution": options.execution, "regParam": 0.01}
    estimator = FetchPushLogisticRegression(**params, maxIter=options.iterations, numWorkers=CORES)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    table = []
    for case in options.cases:
        name, scale = case.split(":")
        folder = workloads.training_folder(float(scale), name)
        rows = cached_vectors(folder, workloads.WIDTH[name])
        table.append([case, *measure(estimator, rows)])
        rows.unpersist()
    print(describe_machine())
    print_table(HEADER, table)


if __name__ == "__main__":
    main()

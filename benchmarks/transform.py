"""`transform` on `dense`: trees beside `xgboost.spark`, and logistic regression beside MLlib.

All four models score the same cached rows in one session. They are fitted to a twentieth as many
rows, which gives the trees their full size. Each repeat scores with a newly fitted logistic model,
since Spark compiles a query for its coefficients, and would otherwise reuse the code.
"""

import argparse
import time
from statistics import median
from typing import Any

from pyspark.sql import DataFrame

from benchmarks.frames import cached_vectors
from benchmarks.races import CONTENDERS
from benchmarks.report import describe_machine, print_table
from benchmarks.speed import with_range
from benchmarks.workloads import training_folder, training_rows

PAIRS = {"resident": "xgboost.spark", "dense-lbfgs": "dense-mllib"}
FITTING_SCALE = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transform", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="of the workload's rows")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=PAIRS, help="one of ours, with its peer")
    options = parser.parse_args()
    few = cached_vectors(training_folder(FITTING_SCALE))
    rows = cached_vectors(training_folder(options.scale))
    table = []
    for ours in [options.only] if options.only else PAIRS:
        seconds = race([ours, PAIRS[ours]], few, rows, options.repeats)
        ratio = median(seconds[1]) / median(seconds[0])
        table.append([ours, PAIRS[ours], *map(with_range, seconds), f"{ratio:.2f}x"])
    print(f"\n{training_rows(options.scale):,} rows, median (range) of {options.repeats}")
    print(describe_machine())
    print_table(["ours", "peer", "ours, s", "peer, s", "ratio"], table)


def race(names: list[str], few: DataFrame, rows: DataFrame, repeats: int) -> list[list[float]]:
    """Return each contender's seconds. The repeats are interleaved, and follow an untimed one."""
    contenders = [CONTENDERS[name] for name in names]
    models: list[Any] = []
    seconds: list[list[float]] = [[] for _ in names]
    for repeat in range(repeats + 1):
        if not models or "dense-lbfgs" in names:
            sample = few.sample(fraction=0.1, seed=repeat) if models else few
            models = [each.fit(sample, each.settings) for each in contenders]
        for model, times in zip(models, seconds, strict=True):
            started = time.perf_counter()
            model.transform(rows if repeat else few).write.format("noop").mode("overwrite").save()
            times.append(time.perf_counter() - started)
    return [times[1:] for times in seconds]


if __name__ == "__main__":
    main()

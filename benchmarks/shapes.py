"""Small data in awkward shapes, beside Spark's own plain work on the same DataFrame.

Each figure is of a query that the session has not seen, since planning and compiling are most of
the cost. A small fit beforehand starts the Python workers and loads the kernels.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession

from benchmarks.report import describe_machine, print_table
from benchmarks.session import local_spark
from spark_hist_boost import FetchPushLogisticRegression, HistBoostClassifier

Timing = tuple[str, str, float, float]  # the shape, the work, its seconds, and the plain work's


def seconds(work: Callable, *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def scan(rows: DataFrame) -> None:
    rows.write.format("noop").mode("overwrite").save()


def narrow_rows(spark: SparkSession, partitions: int) -> DataFrame:
    columns = "sin(id) as x", "cos(3 * id) as y", "sin(id) > cos(3 * id) as label"
    return spark.range(0, 50_000, 1, partitions).selectExpr(*columns)


def many_partitions(spark: SparkSession, partitions: int) -> Iterator[Timing]:
    """The plain work is a sum of one column."""
    rows, shape = narrow_rows(spark, partitions), f"50,000 rows in {partitions:,} partitions"
    plain = seconds(rows.selectExpr("sum(x)").collect)
    for name, estimator in ("trees", HistBoostClassifier), ("linear", FetchPushLogisticRegression):
        fit = estimator(featuresCols=["x", "y"], maxIter=10).fit
        yield shape, f"fit, {name}", seconds(fit, rows), plain


def many_columns(spark: SparkSession, columns: int, strings: int) -> Iterator[Timing]:
    """The plain work is a scan of all columns of the Parquet file."""
    values = np.random.default_rng(0).normal(size=(columns, 1000))
    words = np.array(["low", "middle", "high"])[np.digitize(values[:strings], [-0.5, 0.5])]
    features = {f"c{n}": column for n, column in enumerate([*words, *values[strings:]])}
    shape = f"1,000 rows of {columns:,} columns, {strings:,} of strings"
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table(features | {"label": values[0] > values[-1]}), Path(folder, "rows"))
        rows = spark.read.parquet(folder)
        plain, started = seconds(scan, rows), time.perf_counter()
        model = HistBoostClassifier(featuresCols=list(features), maxIter=10).fit(rows)
        yield shape, "fit", time.perf_counter() - started, plain
        alone = seconds(lambda: scan(model.transform(rows).select("prediction")))
        yield shape, "transform, keeping the prediction", alone, plain
        yield shape, "transform, keeping all", seconds(lambda: scan(model.transform(rows))), plain


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("--partitions", type=int, default=5000, help="0 skips this shape")
    parser.add_argument("--columns", type=int, default=5000, help="0 skips this shape")
    parser.add_argument("--strings", type=int, nargs="+", default=[0, 2500], help="of the columns")
    parser.add_argument("--remote", help="a Spark Connect server on this machine")
    options = parser.parse_args()
    print(describe_machine())
    remote = options.remote and SparkSession.builder.remote(options.remote).getOrCreate()
    spark = remote or local_spark()
    small = narrow_rows(spark, 2)
    for estimator in HistBoostClassifier, FetchPushLogisticRegression:
        scan(estimator(featuresCols=["x", "y"], maxIter=1).fit(small).transform(small))
    timings = list(many_partitions(spark, options.partitions)) if options.partitions else []
    for strings in options.strings if options.columns else []:
        timings += many_columns(spark, options.columns, strings)
    print_table(
        ["shape", "work", "seconds", "plain work, seconds", "ratio"],
        ([*names, f"{s:.1f}", f"{plain:.1f}", f"{s / plain:.1f}"] for *names, s, plain in timings),
    )


if __name__ == "__main__":
    main()

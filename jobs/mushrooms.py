"""Grow exact trees on the agaricus mushrooms, with their columns on one worker and on several.

spark-submit --properties-file conf/local.conf jobs/mushrooms.py agaricus.txt.train
"""

import argparse
import posixpath
import sys

import pandas as pd
from pyspark.sql import DataFrame

from spark_hist_boost import FitError, HistBoostClassifier
from spark_hist_boost.cli.io.reading import read_table
from spark_hist_boost.cli.io.table import ReadRequest
from spark_hist_boost.cli.job import exit_code_of, say, start_spark
from spark_hist_boost.cli.options import ReadOptions
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.failures import blaming_input

PARAMS = {
    "splitMethod": "exact",
    "maxIter": 2,
    "maxDepth": 3,
    "stepSize": 1.0,
    "regLambda": 1.0,
    "maxLeafStep": 100.0,  # XGBoost does not bound its steps.
    "minInstancesPerNode": 1,
    "execution": "jobs",  # This back end can have more workers than there are cores.
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="the libsvm file")
    parser.add_argument("--names", help="XGBoost's feature map; by default featmap.txt beside it")
    parser.add_argument("--workers", type=int, default=3)
    options = parser.parse_args()
    request = ReadRequest(start_spark("mushrooms"), options.data, ReadOptions(format="libsvm"))
    rows = with_names(read_table(request).rows, options.names or map_beside(options.data))
    tables = []
    for workers in (1, options.workers):
        model = HistBoostClassifier(**PARAMS, numWorkers=workers).fit(rows)
        tables.append(model.treesToPandas())
        say(f"\n== {workers} {'workers' if workers > 1 else 'worker'}")
        print_trees(tables[-1])
    if not tables[0].equals(tables[1]):
        raise FitError("The trees differ.")
    say("\nThe same trees, bit for bit.")


def map_beside(data: str) -> str:
    """Return the feature map's default path. pathlib would turn hdfs://host into hdfs:/host."""
    return posixpath.join(posixpath.dirname(data), "featmap.txt*")


def with_names(rows: DataFrame, path: str) -> DataFrame:
    """Name the features by the map's lines, `NUMBER NAME TYPE`, which count from 0 like Spark."""
    with blaming_input(f"cannot read the feature names (--names) in {path}"):
        feature_map = rows.sparkSession.read.csv(path, "idx int, name string", sep="\t")
        lines = feature_map.dropna().collect()
    if not lines:
        raise InputError(f"{path} has no line of the form NUMBER<tab>NAME.")
    width = rows.schema["features"].metadata["numFeatures"]
    attributes = {"num_attrs": width, "attrs": {"numeric": [line.asDict() for line in lines]}}
    return rows.withMetadata("features", {"ml_attr": attributes})


def print_trees(trees: pd.DataFrame) -> None:
    for node in trees.itertuples():
        if node.node == 0:
            say(f"tree {node.tree}")
        what = f"leaf {node.value:+.4f}"
        if node.feature >= 0:
            what = f"[{node.featureName} <= {node.threshold:g}]  gain {node.gain:.2f}"
        say(f"{'  ' * (node.depth + 1)}{what}  cover {node.cover:.2f}")


if __name__ == "__main__":
    sys.exit(exit_code_of(main))

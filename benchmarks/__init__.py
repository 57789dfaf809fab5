"""Comparisons with other boosting libraries: `speed` and `accuracy` are the entry points."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "benchmarks"
CORES = 2
DATA_VARIABLE = "SPARK_HIST_BOOST_DATA"  # names the folder of public data sets

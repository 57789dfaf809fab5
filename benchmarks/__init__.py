"""Comparisons with other boosting libraries: `speed`, `accuracy` and `parity` are the main ones."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "benchmarks"
CORES = 2
DATA_VARIABLE = "SPARK_HIST_BOOST_DATA"  # names the folder of public data sets

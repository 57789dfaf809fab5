"""Several quantiles in one fit beside a fit for each, and how often intervals hold the label."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.metrics import mean_pinball_loss

from benchmarks import DATA_VARIABLE, datasets
from benchmarks.datasets import Dataset
from benchmarks.predictions import with_ours
from benchmarks.report import describe_machine, print_table

LEVELS, COVERAGE = [0.1, 0.5, 0.9], 0.8
PUBLIC = ["bike_sharing", "casual_riders", "california_housing"]
PACKAGED = ["concrete", "Sacramento", "ames", "Computers", "diamonds", "gss_wages"]
_TEST_ROWS = 4000  # Splits are repeated until so many rows have been tested.


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.forecasting", description=__doc__)
    parser.add_argument("--only", choices=["quantiles", "intervals"])
    only, root = parser.parse_args().only, Path(os.environ[DATA_VARIABLE])
    bikes = datasets.public(root, "bike_sharing")
    with_ours(*bikes.split(0), lossType="quantile", maxIter=3)  # This starts Spark, and compiles.
    print(describe_machine())
    if only != "intervals":
        header = ["trees", "crossed in three fits", "pinball loss", "of three fits", "time"]
        print_table(header, [_quantiles(bikes, {"maxIter": 100}), _quantiles(bikes, {})])
    if only != "quantiles":
        header = ["data set", "splits", "coverage", "narrowest third", "widest third"]
        print_table([*header, "their widths' ratio"], _intervals(root, bikes))


def _quantiles(data: Dataset, params: dict) -> list[str]:
    (train, test), params = data.split(0), params | {"lossType": "quantile"}
    separate = [with_ours(train, test, alpha=level, **params) for level in LEVELS]
    joint = with_ours(train, test, "quantiles", quantileProbabilities=LEVELS, **params)
    apart = np.column_stack([one.predictions for one in separate])
    ours, theirs = (
        np.mean([mean_pinball_loss(test.labels, q[:, i], alpha=p) for i, p in enumerate(LEVELS)])
        for q in (joint.predictions, apart)
    )
    return [
        str(params.get("maxIter", "automatic")),
        f"{(np.diff(apart) < 0).any(axis=1).mean():.1%}",
        f"{ours:.3f}",
        f"{theirs:.3f}",
        f"{joint.seconds / sum(one.seconds for one in separate):.2f}",
    ]


def _intervals(root: Path, bikes: Dataset) -> Iterator[list[str]]:
    for name in PUBLIC + PACKAGED:
        data = datasets.public(root, name) if name in PUBLIC else datasets.packaged(name)
        count = min(-(-5 * _TEST_ROWS // len(data.labels)), 12)
        yield _coverage(name, list(map(data.split, range(count))))
    before, later = np.split(np.arange(len(bikes.labels)), [len(bikes.labels) * 4 // 5])
    past, future = bikes.take(before), bikes.take(later)
    yield _coverage("bike_sharing, the latest fifth", [(past, future)])
    latest = before >= len(before) * 4 // 5
    yield _coverage("the same, calibrated on the fifth before", [(past, future)], latest)


def _coverage(
    name: str, splits: list[tuple[Dataset, Dataset]], held_out: np.ndarray | None = None
) -> list[str]:
    low, high = np.concatenate(
        [
            with_ours(train, test, "interval", held_out, coverage=COVERAGE, maxIter=100).predictions
            for train, test in splits
        ]
    ).T
    labels = np.concatenate([test.labels for _, test in splits])
    holds, widths = (low <= labels) & (labels <= high), high - low
    narrow, _, wide = np.array_split(widths.argsort(), 3)
    shares = (f"{holds[rows].mean():.1%}" for rows in (slice(None), narrow, wide))
    return [name, str(len(splits)), *shares, f"{widths[wide].mean() / widths[narrow].mean():.1f}"]


if __name__ == "__main__":
    main()

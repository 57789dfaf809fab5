"""Held-out accuracy beside LightGBM with the same settings, over five seeded splits."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn import metrics
from sklearn.model_selection import train_test_split

from benchmarks import datasets
from benchmarks.datasets import Dataset
from benchmarks.predictions import predict_with_lightgbm, predict_with_ours
from benchmarks.report import describe_machine, print_table

DATA_VARIABLE = "SPARK_HIST_BOOST_DATA"
SPLITS = 5
HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Metric:
    name: str
    score: Callable[[np.ndarray, np.ndarray], float]
    higher_is_better: bool = False


AUC = Metric("AUC", lambda labels, p: metrics.roc_auc_score(labels, p[:, 1]), True)
LOG_LOSS = Metric("log loss", metrics.log_loss)
ERROR = Metric("error", lambda labels, p: metrics.zero_one_loss(labels, p.argmax(axis=1)))
RMSE = Metric("RMSE", metrics.root_mean_squared_error)


@dataclass(frozen=True)
class Comparison:
    """Both libraries' scores on the same splits."""

    dataset: str
    metric: Metric
    ours: np.ndarray
    lightgbm: np.ndarray

    @property
    def difference(self) -> float:
        return float(np.mean(self.ours - self.lightgbm))

    @property
    def standard_error(self) -> float:
        return float(np.std(self.ours - self.lightgbm, ddof=1) / np.sqrt(len(self.ours)))

    @property
    def no_worse(self) -> bool:
        shortfall = -self.difference if self.metric.higher_is_better else self.difference
        return shortfall <= 2 * self.standard_error


def main() -> None:
    options = parse_options()
    comparisons = []
    for name, data in load(options.only, options.scale):
        for comparison in compare(name, data):
            print(*table_row(comparison), sep=", ", file=sys.stderr)  # a whole run takes minutes
            comparisons.append(comparison)
    if not comparisons:
        sys.exit("No data set was compared.")
    print(f"\n{describe_machine()}")
    header = ["data set", "metric", "ours", "LightGBM", "difference", "standard error", "no worse"]
    print_table(header, map(table_row, comparisons))
    sys.exit(0 if all(comparison.no_worse for comparison in comparisons) else 1)


def parse_options() -> argparse.Namespace:
    names = ["dense", *datasets.PUBLIC]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="of dense: 1 is 2,000,000 rows")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    return parser.parse_args()


def load(names: list[str], scale: float) -> Iterator[tuple[str, Dataset]]:
    folder = os.environ.get(DATA_VARIABLE)
    public = [name for name in names if name in datasets.PUBLIC]
    if folder:
        yield from ((name, datasets.PUBLIC[name](Path(folder, name))) for name in public)
    elif public:
        print(f"Skipping the public data sets: {DATA_VARIABLE} is not set.", file=sys.stderr)
    if "dense" in names:
        yield "dense", datasets.dense(scale)


def compare(name: str, data: Dataset) -> list[Comparison]:
    chosen = {0: [RMSE], 2: [AUC]}.get(data.classes, [LOG_LOSS, ERROR])
    scores = np.empty((len(chosen), 2, SPLITS))
    for seed in range(SPLITS):
        train, test = split(data, seed)
        for library, predict in enumerate((predict_with_ours, predict_with_lightgbm)):
            labels, predictions = predict(train, test)
            scores[:, library, seed] = [metric.score(labels, predictions) for metric in chosen]
    return [Comparison(name, metric, *pair) for metric, pair in zip(chosen, scores, strict=True)]


def split(data: Dataset, seed: int) -> tuple[Dataset, Dataset]:
    train, test = train_test_split(
        np.arange(len(data.labels)),
        test_size=HELD_OUT_SHARE,
        stratify=data.labels if data.classes else None,
        random_state=seed,
    )
    return data.take(train), data.take(test)


def table_row(comparison: Comparison) -> list[str]:
    decimals = 5 if comparison.lightgbm.mean() < 10 else 2
    return [
        comparison.dataset,
        comparison.metric.name,
        f"{comparison.ours.mean():.{decimals}f}",
        f"{comparison.lightgbm.mean():.{decimals}f}",
        f"{comparison.difference:+.{decimals}f}",
        f"{comparison.standard_error:.{decimals}f}",
        "yes" if comparison.no_worse else "NO",
    ]


if __name__ == "__main__":
    main()

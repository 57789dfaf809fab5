"""Held-out accuracy beside LightGBM with the same settings, over seeded splits.

Among forty comparisons, chance makes a few look worse. Those are made again with more splits.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import DATA_VARIABLE, datasets
from benchmarks.datasets import Dataset
from benchmarks.objectives import OBJECTIVES, Metric, Objective
from benchmarks.predictions import with_lightgbm, with_ours
from benchmarks.report import describe_machine, print_table
from benchmarks.settings import BEST_FIRST

_RETRIED_SPLITS = 30
_LEAST_DIFFERENCE = 1e-5  # A smaller one does not show in the table.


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
        return shortfall <= max(2 * self.standard_error, _LEAST_DIFFERENCE)


def main() -> None:
    options = parse_options()
    comparisons = []
    for objective in (each for each in OBJECTIVES if each.name in options.objectives):
        for name, data in load([n for n in objective.datasets if n in options.only], options.scale):
            found = compare(objective, name, data, options.splits)
            if not all(comparison.no_worse for comparison in found):
                found = compare(objective, name, data, max(options.splits, _RETRIED_SPLITS))
            for comparison in found:
                print(*table_row(comparison), sep=", ", file=sys.stderr)  # a run takes minutes
                comparisons.append(comparison)
    if not comparisons:
        sys.exit("No data set was compared.")
    print(f"\n{describe_machine()}")
    header = ["data set", "metric", "ours", "LightGBM", "difference", "standard error", "no worse"]
    print_table(header, map(table_row, comparisons))
    sys.exit(0 if all(comparison.no_worse for comparison in comparisons) else 1)


def parse_options() -> argparse.Namespace:
    sets = list(dict.fromkeys(name for objective in OBJECTIVES for name in objective.datasets))
    objectives = [objective.name for objective in OBJECTIVES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parity", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="of dense: 1 is 2,000,000 rows")
    parser.add_argument("--only", nargs="+", choices=sets, default=sets)
    parser.add_argument("--objectives", nargs="+", choices=objectives, default=objectives)
    parser.add_argument("--splits", type=int, default=5, help="of each data set")
    options = parser.parse_args()
    if options.splits < 2:
        parser.error("--splits must be at least 2, to give a standard error")
    return options


def load(names: list[str], scale: float) -> Iterator[tuple[str, Dataset]]:
    for name in names:
        if name == "dense":
            yield name, datasets.dense(scale)
        elif folder := os.environ.get(DATA_VARIABLE):
            yield name, datasets.public(Path(folder), name)
        else:
            print(f"Skipping {name}: {DATA_VARIABLE} is not set.", file=sys.stderr)


def compare(objective: Objective, name: str, data: Dataset, splits: int) -> list[Comparison]:
    chosen = objective.metrics(data)
    scores = np.empty((len(chosen), 2, splits))
    for seed in range(splits):  # also the libraries', or one draw's luck would count in each
        train, test = data.split(seed)
        ours = BEST_FIRST.for_hist_boost() | {"seed": seed} | objective.ours
        seeds = {"bagging_seed": seed, "feature_fraction_seed": seed}
        theirs = BEST_FIRST.for_lightgbm() | seeds | objective.lightgbm
        fits = with_ours(train, test, "", None, **ours), with_lightgbm(train, test, **theirs)
        for library, (predictions, _) in enumerate(fits):
            scores[:, library, seed] = [metric.score(test, predictions) for metric in chosen]
    title = name if objective.name == "plain" else f"{objective.name}: {name}"
    return [Comparison(title, metric, *pair) for metric, pair in zip(chosen, scores, strict=True)]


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

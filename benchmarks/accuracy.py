"""Held-out loss and time with nothing set, beside CatBoost, LightGBM and XGBoost.

The rules of automatic mode were chosen on the sets of `DEVELOPMENT`. Those of `REPORTED` had no
part in that, so only they decide the verdicts on accuracy.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import CORES, DATA_VARIABLE, datasets, workloads
from benchmarks.datasets import Dataset
from benchmarks.frames import cached_vectors
from benchmarks.objectives import LOG_LOSS, NDCG, RMSE
from benchmarks.predictions import LIBRARIES, OURS
from benchmarks.report import describe_machine, print_table

DEVELOPMENT = [
    *("heart_scale", "titanic", "concrete", "Sacramento", "ames", "credit_data", "hpc_data"),
    *("higgs_sample", "lending_club", "bike_sharing", "adult", "InstEval", "flights"),
]
REPORTED = [
    *("attrition", "cells", "sparse_text", "lgbm_lambdarank", "spam7", "mlc_churn", "Computers"),
    *("agaricus", "letter", "california_housing", "diamonds", "gss_wages"),
]
_SOLVED = 0.001  # The log loss is floored here, since a ratio of two such losses means nothing.


@dataclass(frozen=True)
class Result:
    """Each library's mean loss on one data set, and the mean seconds of its fits."""

    name: str
    losses: dict[str, float]
    seconds: dict[str, float]

    def against(self, *peers: str) -> float:
        return self.losses[OURS] / min(self.losses[peer] for peer in peers)

    @property
    def against_best(self) -> float:
        return self.against(*(library for library in self.losses if library != OURS))


@dataclass(frozen=True)
class Verdict:
    """A ratio, and the most that it should be."""

    subject: str
    ratio: float
    most: float

    @property
    def holds(self) -> bool:
        return self.ratio <= self.most


def main() -> None:
    names = [*REPORTED, *DEVELOPMENT, "dense"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    wanted, results = parser.parse_args().only, []
    for library in LIBRARIES.values():  # This starts Spark, and compiles.
        warm_up = datasets.packaged("Sacramento")
        library(warm_up, warm_up)
    for name, data in _loaded([name for name in wanted if name != "dense"]):
        results.append(compare(name, data))
        print(*_table_row(results[-1]), sep=", ", file=sys.stderr)  # A run takes half an hour.
    verdicts = [*judge(results), *(_on_dense() if "dense" in wanted else ())]
    print(f"\n{describe_machine()}")
    header = ["data set", *LIBRARIES, "over CatBoost", "over the best", "our s", "CatBoost's s"]
    for half in REPORTED, DEVELOPMENT:
        if some := [result for result in results if result.name in half]:
            print_table(header, map(_table_row, some))
            print(f"\nGeometric mean over CatBoost: {_mean_ratio(some):.3f}")
    rows = ([v.subject, f"{v.ratio:.3f}", f"{v.most:.2f}", v.holds] for v in verdicts)
    print_table(["", "ratio", "at most", "holds"], rows)
    sys.exit(0 if verdicts and all(verdict.holds for verdict in verdicts) else 1)


def compare(name: str, data: Dataset) -> Result:
    """Fit every library on the same splits. Small sets get more, since their losses are noisy."""
    splits = 5 if len(data.labels) < 2000 else 3 if len(data.labels) < 7000 else 1
    losses, seconds = dict.fromkeys(LIBRARIES, 0.0), dict.fromkeys(LIBRARIES, 0.0)
    for seed in range(splits):
        train, test = data.split(seed)
        for library, fit_and_predict in LIBRARIES.items():
            predictions, taken = fit_and_predict(train, test)
            losses[library] += _loss(test, predictions) / splits
            seconds[library] += taken / splits
    return Result(name, losses, seconds)


def judge(results: list[Result]) -> Iterator[Verdict]:
    if reported := [result for result in results if result.name in REPORTED]:
        yield Verdict("loss over CatBoost's, geometric mean", _mean_ratio(reported), 0.98)
        worst = max(reported, key=lambda result: result.against_best)
        yield Verdict(f"the worst set over the best peer: {worst.name}", worst.against_best, 1.02)
    if results:
        ours, theirs = (sum(r.seconds[name] for r in results) for name in (OURS, "CatBoost"))
        yield Verdict("total time over CatBoost's", ours / theirs, 1 / 3)


def _on_dense() -> Iterator[Verdict]:
    """Time whole fits. Ours count only if they reach the AUC of LightGBM's 1,000 trees."""
    import pandas as pd
    from lightgbm import LGBMClassifier

    from spark_hist_boost import HistBoostClassifier

    folder, held_out = workloads.training_folder(1.0), pd.read_parquet(workloads.held_out_folder())
    labels, features = held_out.pop("label"), held_out.to_numpy()
    rows = cached_vectors(folder)
    HistBoostClassifier(maxIter=5).fit(rows)  # Spark's first reading is slower.
    _, fixed_seconds = _timed(lambda: HistBoostClassifier(maxIter=100).fit(rows))
    model, seconds = _timed(lambda: HistBoostClassifier().fit(rows))
    auc = roc_auc_score(labels, model.scoreLocal(features)["probability"][:, 1])
    data = datasets.dense(1.0)
    x, peer = data.features.to_numpy(), LGBMClassifier(n_estimators=1000, n_jobs=CORES, verbose=-1)
    _, peer_seconds = _timed(lambda: peer.fit(x, data.labels))
    peer_auc = roc_auc_score(labels, peer.predict_proba(features)[:, 1])
    print(f"\ndense: AUC {auc:.4f} in {seconds:.1f} s, with {model.chosenParams}")
    print(f"100 trees: {fixed_seconds:.1f} s. LightGBM: AUC {peer_auc:.4f} in {peer_seconds:.1f} s")
    ratio = seconds / peer_seconds if auc >= peer_auc else np.inf
    yield Verdict("dense: time to the AUC of LightGBM's 1,000 trees, over theirs", ratio, 0.25)
    yield Verdict("dense: time over that of 100 trees", seconds / fixed_seconds, 6)


def _loaded(names: list[str]) -> Iterator[tuple[str, Dataset]]:
    for name in names:
        if name in datasets.PACKAGED:
            yield name, datasets.packaged(name)
        elif folder := os.environ.get(DATA_VARIABLE):
            yield name, datasets.public(Path(folder), name)
        else:
            print(f"Skipping {name}: {DATA_VARIABLE} is not set.", file=sys.stderr)


def _loss(test: Dataset, predictions: np.ndarray) -> float:
    if test.groups is not None:
        return 1 - NDCG.score(test, predictions)
    if test.classes:
        return max(LOG_LOSS.score(test, predictions), _SOLVED)
    return RMSE.score(test, predictions)


def _mean_ratio(results: list[Result]) -> float:
    return statistics.geometric_mean(result.against("CatBoost") for result in results)


def _timed(run: Callable[[], Any]) -> tuple[Any, float]:
    started = time.monotonic()
    return run(), time.monotonic() - started


def _table_row(result: Result) -> list[str]:
    return [
        result.name,
        *(f"{loss:.4g}" if loss < 1000 else f"{loss:.0f}" for loss in result.losses.values()),
        *(f"{ratio:.3f}" for ratio in (result.against("CatBoost"), result.against_best)),
        *(f"{result.seconds[library]:.1f}" for library in (OURS, "CatBoost")),
    ]


if __name__ == "__main__":
    main()

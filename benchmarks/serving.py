"""Scoring without Spark beside LightGBM and XGBoost: one row, a batch, and the first score.

All three score the same trees: ours are fitted, and then exported. The peers get what they are
fastest on, a NumPy array whose categories and dates are already numbers. We get raw rows: a dict
for one row, and for a batch a pandas frame, or an array where all features are numbers.
"""

import argparse
import compileall
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import xgboost

from benchmarks import CORES, DATA_VARIABLE, ROOT, workloads
from benchmarks.report import describe_machine, print_table
from benchmarks.session import local_spark
from benchmarks.settings import BEST_FIRST, Settings
from spark_hist_boost import HistBoostClassifier, serving

TRAINING_ROWS, BATCH_ROWS, SINGLE_ROWS = 100_000, 20_000, 1000
REPEATS = 3
LARGE = Settings(trees=500, leaves=255, learning_rate=0.05)

_OUR_START = "from spark_hist_boost import serving; serving.load({folder!r}).score({row!r})"
_LIGHTGBM_START = (
    "import lightgbm; lightgbm.Booster(model_file={file!r}).predict([[0.0] * {width}])"
)


class Contest:
    """One model in all three libraries, with held-out rows in each one's form."""

    def __init__(self, table: pd.DataFrame, settings: Settings, folder: Path) -> None:
        folder.mkdir()
        table[:TRAINING_ROWS].to_parquet(folder / "rows.parquet")
        self.rows = table[TRAINING_ROWS:][:BATCH_ROWS].drop(columns="label")
        estimator = HistBoostClassifier(featuresCols=list(self.rows), **settings.for_hist_boost())
        model = estimator.fit(local_spark().read.parquet(str(folder / "rows.parquet")))
        model.saveLocal(folder / "model")
        (folder / "lightgbm.txt").write_text(model.toLightGBM())
        self.folder = folder
        self.lightgbm = lightgbm.Booster(model_file=folder / "lightgbm.txt")
        exported = model.toXGBoost(missing=np.nan, accept="precision")
        self.xgboost = xgboost.Booster(model_file=bytearray(exported, "utf-8"))
        coded = model.toExportInput(self.rows)
        for name, categories in model.exportedCategories.items():
            codes = pd.Categorical(coded[name], categories).codes
            coded[name] = np.where(codes < 0, np.nan, codes)
        self.coded = np.ascontiguousarray(coded.to_numpy(float))

    def one_row(self) -> list[str]:
        """Time a different row at each call, as a service would see them."""
        scorer, dicts = serving.load(self.folder / "model"), self.rows.to_dict("records")
        ours = _median_call(scorer.score, dicts[:SINGLE_ROWS])
        theirs = _median_call(
            lambda row: self.lightgbm.predict(row, num_threads=1), self.coded[:SINGLE_ROWS, None]
        )
        return [f"{ours * 1e6:.0f}", f"{theirs * 1e6:.0f}", f"{theirs / ours:.1f}x"]

    def batch(self, threads: int) -> list[str]:
        scorer = serving.load(self.folder / "model", threads=threads)
        are_numbers = self.rows.select_dtypes("number").shape == self.rows.shape
        rows = np.ascontiguousarray(self.rows) if are_numbers else self.rows
        narrow = self.coded.astype(np.float32)
        self.xgboost.set_param("nthread", threads)
        ours, *peers = (
            _fastest(lambda: scorer.score(rows)["probability"][:, 1]),
            _fastest(lambda: self.lightgbm.predict(self.coded, num_threads=threads)),
            _fastest(lambda: self.xgboost.inplace_predict(narrow)),
        )
        difference = max(np.abs(scores - ours[1]).max() for _, scores in peers)
        times = [f"{seconds / len(rows) * 1e6:.2f}" for seconds, _ in (ours, *peers)]
        return [*times, *(f"{seconds / ours[0]:.1f}x" for seconds, _ in peers), f"{difference:.0e}"]

    def first_score(self, installed: Path) -> list[str]:
        """Time new processes, on a host that has the compiled kernels and on one that has none."""
        row = self.rows[:1].astype(dict.fromkeys(self.rows.select_dtypes("datetimetz"), str))
        given = {k: v if v == v else None for k, v in row.to_dict("records")[0].items()}
        ours = "import datetime\n" + _OUR_START.format(folder=str(self.folder / "model"), row=given)
        file = str(self.folder / "lightgbm.txt")
        theirs = _LIGHTGBM_START.format(file=file, width=self.coded.shape[1])
        seconds = [
            statistics.median(_start(program, installed, cache()) for _ in range(REPEATS))
            for program, cache in [
                (ours, lambda: os.environ.get("NUMBA_CACHE_DIR", "")),
                (ours, lambda: mkdtemp(dir=self.folder)),
                (theirs, lambda: ""),
            ]
        ]
        return [*(f"{s:.2f}" for s in seconds), f"{seconds[2] / seconds[1]:.1f}x"]


def _median_call(score: Callable[[Any], Any], rows: Sequence[Any] | np.ndarray) -> float:
    times = []
    for row in [*rows, *rows]:  # The first pass is not counted, since it may compile.
        start = time.perf_counter()
        score(row)
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(rows) :])


def _fastest(score: Callable[[], Any]) -> tuple[float, np.ndarray]:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        scores = score()
        times.append(time.perf_counter() - start)
    return min(times), scores


def _start(program: str, folder: Path, cache: str) -> float:
    """Return the seconds from starting Python until the program's last line has run."""
    variables = os.environ | {"NUMBA_CACHE_DIR": cache, "PYTHONPATH": str(folder)}
    command, start = (
        [sys.executable, "-c", f"{program}\nimport time; print(time.time())"],
        time.time(),
    )
    return float(subprocess.check_output(command, cwd=folder, env=variables).split()[-1]) - start


def _tables() -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield `dense`, and flights with their strings, gaps, a date and a timestamp."""
    yield "dense", pd.read_parquet(workloads.held_out_folder("dense"))
    if DATA_VARIABLE not in os.environ:
        print(f"Set {DATA_VARIABLE} to include the flights.")
        return
    flights = workloads.read_flights(Path(os.environ[DATA_VARIABLE], "flights"))
    flights = flights.sample(TRAINING_ROWS + BATCH_ROWS, random_state=0, ignore_index=True)
    days = pd.to_datetime(flights[["year", "month", "day"]])
    departures = days + pd.to_timedelta(flights.hour * 60 + flights.minute, "min")
    departures = departures.dt.tz_localize("UTC").dt.as_unit("us")
    distances = flights.distance.mask(flights.index % 10 == 0)
    yield "flights", flights.assign(date=days.dt.date, departure=departures, distance=distances)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="leave out the large model")
    small = parser.parse_args().small
    rows, batches, starts = [], [], []
    with TemporaryDirectory() as scratch:
        # An install has its bytecode, which a checkout may lack.
        shutil.copytree(ROOT / "spark_hist_boost", Path(scratch, "spark_hist_boost"))
        compileall.compile_dir(scratch, quiet=1)
        contests = {}
        for name, table in _tables():
            for settings in [BEST_FIRST] if small or name != "dense" else [BEST_FIRST, LARGE]:
                title = f"{name}, {settings.trees} trees of {settings.leaves} leaves"
                contests[title] = Contest(table, settings, Path(scratch, title))
        local_spark().stop()
        for title, contest in contests.items():
            rows.append([title, *contest.one_row()])
            batches += [[title, threads, *contest.batch(threads)] for threads in (1, CORES)]
            starts.append([title, *contest.first_score(Path(scratch))])
    print(describe_machine())
    print_table(["one row", "ours, µs", "LightGBM, µs", "ratio"], rows)
    times = ["ours, µs a row", "LightGBM", "XGBoost"]
    ratios = ["ratio to LightGBM", "to XGBoost", "greatest difference"]
    print_table([f"{BATCH_ROWS:,} rows", "threads", *times, *ratios], batches)
    print_table(["first score", "ours, s", "on a new host", "LightGBM", "ratio, new host"], starts)


if __name__ == "__main__":
    main()

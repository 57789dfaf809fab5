"""Held-out log loss of logistic regression on raw columns, beside a scikit-learn pipeline's.

Ours has its default params. The pipeline imputes and flags missing numbers, scales them, one-hot
encodes strings and the hour, weekday and month of a time, and cross-validates its penalty.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks import DATA_VARIABLE, datasets
from benchmarks.datasets import Dataset
from benchmarks.report import describe_machine, print_table
from benchmarks.session import local_spark
from spark_hist_boost import FetchPushLogisticRegression

Splits = list[tuple[Dataset, Dataset]]

_CLOCK = ["year", "month", "day", "hour", "minute"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.logistic", description=__doc__)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    wanted, rows = parser.parse_args().only, []
    for name, splits in _cases(Path(os.environ[DATA_VARIABLE])):
        if wanted in name:
            losses = [[_loss(fit, *split) for fit in (_ours, _pipeline)] for split in splits]
            rows.append([name, len(splits), *(f"{loss:.4f}" for loss in np.mean(losses, axis=0))])
    print(f"\n{describe_machine()}")
    print_table(["data set", "splits", "ours", "scikit-learn"], rows)


def _cases(root: Path) -> Iterator[tuple[str, Splits]]:
    yield "adult", list(map(datasets.public(root, "adult").split, range(3)))
    titanic = datasets.public(root, "titanic")
    yield "titanic", list(map(titanic.split, range(10)))
    whole = pd.read_csv(root / "titanic" / "train.csv.gz").drop(columns=["Survived", "PassengerId"])
    yield (
        "titanic, with name, ticket and cabin",
        list(map(replace(titanic, features=whole).split, range(10))),
    )
    flights = datasets.public(root, "flights")
    yield "flights", [flights.split(0)]
    when = pd.to_datetime(flights.features[_CLOCK])
    table = flights.features.drop(columns=[*_CLOCK, "sched_dep_time"]).assign(when=when)
    parts = np.split(np.argsort(when.to_numpy(), kind="stable"), [len(when) * 4 // 5])
    earlier, later = map(replace(flights, features=table).take, parts)
    yield "flights, with a timestamp, on the latest fifth", [(earlier, later)]


def _loss(fit: Callable, train: Dataset, test: Dataset) -> float:
    return log_loss(test.labels, fit(train, test.features))


def _ours(train: Dataset, test: pd.DataFrame) -> np.ndarray:
    table = pa.Table.from_pandas(train.features.assign(label=train.labels), preserve_index=False)
    spark = local_spark()
    spark.conf.set("spark.sql.session.timeZone", "UTC")
    model = FetchPushLogisticRegression(featuresCols=list(test)).fit(spark.createDataFrame(table))
    return model.scoreLocal(test)["probability"]


def _pipeline(train: Dataset, test: pd.DataFrame) -> np.ndarray:
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    words = OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=5)
    encoder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (words, make_column_selector(dtype_exclude="number")),
    )
    folds = StratifiedKFold(5 if len(train.labels) < 100_000 else 3, shuffle=True, random_state=0)
    grid = {"C": [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3]}
    search = GridSearchCV(LogisticRegression(max_iter=1000), grid, scoring="neg_log_loss", cv=folds)
    pipeline = make_pipeline(encoder, search).fit(_with_parts(train.features), train.labels)
    return pipeline.predict_proba(_with_parts(test))


def _with_parts(table: pd.DataFrame) -> pd.DataFrame:
    if "when" not in table:
        return table
    parts = {
        part: getattr(table.when.dt, part).astype(str) for part in ("hour", "weekday", "month")
    }
    return table.assign(when=(table.when - pd.Timestamp(0)).dt.total_seconds(), **parts)


if __name__ == "__main__":
    main()

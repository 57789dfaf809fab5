"""Seeded data, written once as Parquet under build/. All but `flights` is synthetic.

dense   2,000,000 x 28 floats (the shape of HIGGS): columns f0..f27, label
text    72,309 x 20,958, about 50 real values a row (real-sim): indices, values, label
clicks  500,000 x 20,000,000, about 30 ones a row, 3.3 million columns in use (kdda): the same
classes 500,000 rows of dense, with seven classes in place of two
broad   100,000 rows of dense, with noise up to 500 columns
flights 290,000 real flights, with their columns of text
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import BUILD, DATA_VARIABLE

ROWS = {"dense": 2_000_000, "text": 72_309, "clicks": 500_000}
ROWS |= {"classes": 500_000, "broad": 100_000, "flights": 290_000}
WIDTH = {"dense": 28, "text": 20_958, "clicks": 20_000_000}
DENSE_FEATURES = [f"f{index}" for index in range(WIDTH["dense"])]
ROWS_PER_FILE = 1_000_000


def training_rows(scale: float, name: str = "dense") -> int:
    return int(ROWS[name] * scale)


def training_folder(scale: float, name: str = "dense") -> Path:
    return _generated(name, training_rows(scale, name), seed=1)


def held_out_folder(name: str = "dense") -> Path:
    return _generated(name, ROWS[name] // 10, seed=2)


def _generated(name: str, rows: int, seed: int) -> Path:
    folder = BUILD / "data" / f"{name}-{rows}-rows-seed-{seed}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Renamed when complete, so that an interrupted run leaves no short data set behind.
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        _write_parts(unfinished, name, rows, seed)
        unfinished.rename(folder)
    return folder


def _write_parts(folder: Path, name: str, rows: int, seed: int) -> None:
    parts = max(2, -(-rows // ROWS_PER_FILE))
    for part in range(parts):
        count, rng = (rows + part) // parts, np.random.default_rng([seed, part])
        if name == "flights":
            table = _flights().slice((seed - 1) * ROWS[name] + part * (rows // parts), count)
        else:
            table = _SYNTHETIC[name](count, rng)
        path = folder / f"part-{part:03}.parquet"
        pq.write_table(table, path, row_group_size=250_000, use_dictionary=False)


def _draw_labels(log_odds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (rng.random(len(log_odds)) < 1 / (1 + np.exp(-log_odds))).astype(np.float64)


def _sparse_table(name: str, rows: int, rng: np.random.Generator) -> pa.Table:
    """A column's popularity follows a power law, and the popular ones are scattered."""
    width, draws = WIDTH[name], {"text": 58, "clicks": 32}[name]
    ranks = (float(width) ** rng.random((rows, draws))).astype(np.int64) - 1
    columns = np.sort(ranks * 7_368_787 % width, axis=1)
    distinct = np.diff(columns, axis=1, prepend=-1) != 0
    offsets = np.concatenate([[0], np.cumsum(distinct.sum(axis=1))]).astype(np.int32)
    indices = columns[distinct]
    values = rng.lognormal(-0.2, 0.5, len(indices)) if name == "text" else np.ones(len(indices))
    effects = np.sin(indices * 12.9898) * (np.cos(indices * 78.233) > 0.3)
    margins = np.add.reduceat(effects * values, offsets[:-1])
    return pa.table(
        {
            "indices": pa.ListArray.from_arrays(offsets, indices.astype(np.int32)),
            "values": pa.ListArray.from_arrays(offsets, values.astype(np.float32)),
            "label": _draw_labels(margins - np.median(margins), rng),
        }
    )


def _dense_table(rows: int, rng: np.random.Generator) -> pa.Table:
    x = rng.standard_normal((len(DENSE_FEATURES), rows), dtype=np.float32)
    # Like HIGGS: seven skewed masses, and four tags with three values each.
    x[21:] = np.exp(0.5 * x[21:])
    for tag in (8, 12, 16, 20):
        x[tag] = np.digitize(x[tag], [0.0, 0.7])
    return pa.table([*x, _draw_labels(_dense_log_odds(x), rng)], names=[*DENSE_FEATURES, "label"])


def _dense_log_odds(x: np.ndarray) -> np.ndarray:
    return (
        0.8 * x[0] * x[1]
        + np.sin(2 * x[2])
        + 0.5 * x[3] ** 2
        + 0.7 * (x[8] - 0.7) * x[4]
        + 0.9 * np.tanh(x[25] - x[26] * x[27])
        + 0.4 * np.abs(x[5] - x[6])
        + 0.3 * x[7]
        + 0.5 * (x[9] > 0.5) * (x[10] < 0)
        + 0.15 * x[11:20].sum(axis=0)
        - 1.15
    )


def _classes_table(rows: int, rng: np.random.Generator) -> pa.Table:
    table = _dense_table(rows, rng).drop_columns("label")
    latent = _dense_log_odds(np.array(table.columns)) + rng.logistic(size=rows)
    return table.append_column("label", [np.digitize(latent, np.arange(-2.5, 3)).astype(float)])


def _broad_table(rows: int, rng: np.random.Generator) -> pa.Table:
    table = _dense_table(rows, rng)
    for index in range(len(DENSE_FEATURES), 500):
        table = table.append_column(f"f{index}", [rng.standard_normal(rows, dtype=np.float32)])
    return table


def read_flights(folder: Path) -> pd.DataFrame:
    """Read what is known of each flight before departure. The label is a late arrival."""
    table = pd.read_csv(folder / "flights.csv.gz").dropna(subset="arr_delay")
    leaks = ["dep_time", "dep_delay", "arr_time", "arr_delay", "air_time"]
    # time_hour repeats month, day and hour as text.
    features = table.drop(columns=[*leaks, "time_hour"])
    return features.assign(label=(table["arr_delay"] > 15).astype(float))


@cache
def _flights() -> pa.Table:
    """Return the flights shuffled. The first rows are for training, and the next are held out."""
    rows = read_flights(Path(os.environ[DATA_VARIABLE], "flights"))
    return pa.Table.from_pandas(rows.sample(frac=1, random_state=0), preserve_index=False)


_SYNTHETIC: dict[str, Callable[[int, np.random.Generator], pa.Table]] = {
    "dense": _dense_table,
    "text": partial(_sparse_table, "text"),
    "clicks": partial(_sparse_table, "clicks"),
    "classes": _classes_table,
    "broad": _broad_table,
}


def training_batches(scale: float, name: str) -> list[pa.RecordBatch]:
    """As a fit's tasks would get them."""
    batches = pq.read_table(training_folder(scale, name)).to_batches()
    return batches if name == "dense" else list(sparse_vectors(WIDTH[name], batches))


def sparse_vectors(width: int, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        fields = {
            "type": np.zeros(len(batch), np.int8),
            "size": np.full(len(batch), width, np.int32),
            "indices": batch["indices"],
            "values": batch["values"].cast(pa.list_(pa.float64())),
        }
        vectors = pa.StructArray.from_arrays(list(fields.values()), list(fields))
        yield pa.record_batch({"features": vectors, "label": batch["label"]})

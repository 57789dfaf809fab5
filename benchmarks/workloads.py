"""Seeded synthetic data, written once as Parquet under build/.

`dense` has the shape of HIGGS: 2,000,000 rows of 28 floats (f0..f27) and a binary label.
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import BUILD

DENSE_ROWS = 2_000_000
DENSE_FEATURES = [f"f{index}" for index in range(28)]
ROWS_PER_FILE = 1_000_000


def training_rows(scale: float) -> int:
    return int(DENSE_ROWS * scale)


def training_folder(scale: float) -> Path:
    return _generated(training_rows(scale), seed=1)


def held_out_folder() -> Path:
    return _generated(DENSE_ROWS // 10, seed=2)


def _generated(rows: int, seed: int) -> Path:
    folder = BUILD / "data" / f"dense-{rows}-rows-seed-{seed}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Renamed when complete, so that an interrupted run leaves no short data set behind.
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        _write_parts(unfinished, rows, seed)
        unfinished.rename(folder)
    return folder


def _write_parts(folder: Path, rows: int, seed: int) -> None:
    parts = max(2, -(-rows // ROWS_PER_FILE))
    for part in range(parts):
        table = _dense_table((rows + part) // parts, np.random.default_rng([seed, part]))
        path = folder / f"part-{part:03}.parquet"
        pq.write_table(table, path, row_group_size=250_000, use_dictionary=False)


def _dense_table(rows: int, rng: np.random.Generator) -> pa.Table:
    x = rng.standard_normal((len(DENSE_FEATURES), rows), dtype=np.float32)
    # Like HIGGS: seven skewed masses, and four tags with three values each.
    x[21:] = np.exp(0.5 * x[21:])
    for tag in (8, 12, 16, 20):
        x[tag] = np.digitize(x[tag], [0.0, 0.7])
    label = rng.random(rows) < 1 / (1 + np.exp(-_dense_log_odds(x)))
    return pa.table([*x, label.astype(np.float64)], names=[*DENSE_FEATURES, "label"])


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

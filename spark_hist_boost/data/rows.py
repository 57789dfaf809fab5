"""Training rows as they are read from Arrow, before anything is known of the whole set."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from spark_hist_boost.data import features as reading
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.hashing import hash_strings, mix

# A batch's columns: these (the last two are optional), and the features under any other names.
LABEL = "label"  # doubles or strings
WEIGHT = "weight"
OFFSET = "offset"

_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Rows:
    features: Features
    labels: pa.Array
    weights: np.ndarray | None
    offsets: np.ndarray | None  # added to the margins
    hashes: np.ndarray  # of each row's whole content

    @property
    def row_count(self) -> int:
        return len(self.hashes)


@dataclass(frozen=True)
class Flaws:
    """Stands in for rows that cannot be read, so that the driver can report totals."""

    counts: Counter[str] = field(default_factory=Counter)  # rows, by the column's role
    widths: frozenset[int] = frozenset()
    row_count = 0

    def __bool__(self) -> bool:
        return bool(self.counts) or len(self.widths) > 1 or 0 in self.widths

    def __or__(self, other: "Flaws") -> "Flaws":
        return Flaws(self.counts + other.counts, self.widths | other.widths)


def read_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[Rows | Flaws]:
    """Rows of weight 0 are left out, so they affect neither the bins nor the counts."""
    for batch in rechunked(batches):
        if WEIGHT in batch.schema.names:
            kept = reading.to_floats(batch[WEIGHT]) != 0
            batch = batch if kept.all() else batch.filter(kept)
        if len(batch):
            flaws = _inspect(batch)
            yield flaws or _read(batch, *flaws.widths)


def rechunked(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join small batches and cut large ones: a chunk is the unit of memory and of overhead."""
    held, held_bytes = [], 0
    for batch in batches:
        step = max(len(batch) * _CHUNK_BYTES // max(batch.nbytes, 1), 1)
        for start in range(0, len(batch), step):
            held.append(batch.slice(start, step))
            held_bytes += held[-1].nbytes
            if held_bytes >= _CHUNK_BYTES:
                yield pa.concat_batches(held)
                held, held_bytes = [], 0
    if held:
        yield pa.concat_batches(held)


def _feature_columns(batch: pa.RecordBatch) -> list[pa.Array]:
    return [batch[name] for name in batch.schema.names if name not in (LABEL, WEIGHT, OFFSET)]


def _inspect(batch: pa.RecordBatch) -> Flaws:
    counts = Counter({LABEL: batch[LABEL].null_count})
    if not reading.is_text(batch[LABEL]):
        counts[LABEL] = int((~np.isfinite(reading.to_floats(batch[LABEL]))).sum())
    if WEIGHT in batch.schema.names:
        weights = reading.to_floats(batch[WEIGHT])
        counts[WEIGHT] = int((~(np.isfinite(weights) & (weights >= 0))).sum())
    if OFFSET in batch.schema.names:
        counts[OFFSET] = int((~np.isfinite(reading.to_floats(batch[OFFSET]))).sum())
    columns = _feature_columns(batch)
    if not reading.is_vector(columns):
        return Flaws(+counts, frozenset([len(columns)]))
    counts["features"] = columns[0].null_count
    return Flaws(+counts, frozenset(reading.widths_of(columns[0])))


def _read(batch: pa.RecordBatch, width: int) -> Rows:
    columns = _feature_columns(batch)
    if reading.is_vector(columns):
        features = reading.read_vectors(columns[0], width)
    else:
        features = reading.read_columns(columns)
    labels = batch[LABEL]
    if reading.is_text(labels):
        label_words = hash_strings(labels)
    else:
        numbers = reading.to_floats(labels) + 0.0  # adding 0.0 turns -0.0 into 0.0
        labels, label_words = pa.array(numbers), numbers.view(np.uint64)
    hashes = mix(features.hashes()) + label_words
    weights, offsets = (
        reading.to_floats(batch[name]).copy() if name in batch.schema.names else None
        for name in (WEIGHT, OFFSET)
    )
    for given in (array for array in (weights, offsets) if array is not None):
        hashes = mix(hashes) + given.view(np.uint64)
    compact = Features(features.numbers.compacted(), features.text)
    return Rows(compact, labels, weights, offsets, mix(hashes))

"""Reading Arrow batches into checked chunks of rows, before anything is known of the whole set."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data import features as reading
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.hashing import hash_strings, key_of, mix
from spark_hist_boost.data.matrix import SparseMatrix, stacked, taken_rows
from spark_hist_boost.data.packs import Packs, unpacked

# These are a batch's *roles*, of which only the label is required. Other columns are features.
# A vector is a struct, or else a column for each field, whose name ends in _ and the field's.
LABEL = "label"  # doubles or strings, or vectors of doubles
CENSOR = "censor"  # 1 where the event was seen. The label then becomes [time, event].
WEIGHT = "weight"
OFFSET = "offset"
GROUP = "group"  # int64: a hash of the query's id
VALIDATION = "validationIndicator"  # booleans
ROLES = LABEL, CENSOR, WEIGHT, OFFSET, GROUP, VALIDATION
RAGGED = "ragged"  # counts the labels that are vectors of another length

_CHUNK_BYTES = 8 << 20
# Long rows get larger chunks: merging two sketches costs as much as making one from 8,000 rows.
_CHUNK_ROWS, _MOST_CHUNK_BYTES = 8000, 32 << 20
_HELD_OUT = key_of("validation")
_BY_ROW = "labels", "weights", "offsets", "groups", "hashes", "occurrences"


@dataclass(frozen=True)
class Rows:
    """A chunk of training rows. Its validation rows are kept apart, so no pass learns from them."""

    features: Features
    labels: pa.Array  # Vectors are lists of a fixed size.
    weights: np.ndarray | None
    offsets: np.ndarray | None  # added to the margins
    groups: np.ndarray | None  # uint64
    hashes: np.ndarray  # of each row's whole content, with its group xor-ed in last
    was_sparse: bool  # whether some came as sparse vectors, however they are stored now
    validation: "Rows | None" = None
    occurrences: np.ndarray | None = None  # uint64, once `folds.numbered` has counted equal rows

    @property
    def row_count(self) -> int:
        return len(self.hashes)

    @property
    def weights_or_ones(self) -> np.ndarray:
        return np.ones(self.row_count) if self.weights is None else self.weights

    def take(self, rows: np.ndarray) -> "Rows":
        """Return these training rows, without any validation rows."""
        text = {slot: column.take(rows) for slot, column in self.features.text.items()}
        features = Features(taken_rows(self.features.numbers, rows), text)
        arrays: Any = {n: a.take(rows) for n in _BY_ROW if (a := getattr(self, n)) is not None}
        return replace(self, features=features, validation=None, **arrays)

    @classmethod
    def joined(cls, chunks: Sequence["Rows"]) -> "Rows":
        """Return the rows of several chunks as one."""

        def concatenated(parts: list) -> Any:
            return (np.concatenate if isinstance(parts[0], np.ndarray) else pa.concat_arrays)(parts)

        first, parts = chunks[0], [rows.features for rows in chunks]
        text = {slot: concatenated([part.text[slot] for part in parts]) for slot in parts[0].text}
        names = (name for name in _BY_ROW if getattr(first, name) is not None)
        held_out = [rows.validation for rows in chunks if rows.validation]
        return replace(
            first,
            features=Features(stacked([part.numbers for part in parts]), text),
            was_sparse=any(rows.was_sparse for rows in chunks),
            validation=cls.joined(held_out) if held_out else None,
            **{name: concatenated([getattr(rows, name) for rows in chunks]) for name in names},
        )


@dataclass(frozen=True)
class InvalidRows:
    """Counts of bad values, which replace a chunk so that the driver can report totals.

    It is false if there is nothing wrong.
    """

    counts: Counter[str | int] = field(default_factory=Counter)  # by role, or a column's index
    widths: frozenset[int] = frozenset()
    row_count = 0

    def __bool__(self) -> bool:
        return bool(self.counts) or len(self.widths) > 1 or 0 in self.widths

    def __or__(self, other: "InvalidRows") -> "InvalidRows":
        return InvalidRows(self.counts + other.counts, self.widths | other.widths)


def read_rows(
    batches: Iterable[pa.RecordBatch],
    widths: Sequence[int] = (),
    packs: Packs = (),
    targets: int = 0,
) -> Iterator[Rows | InvalidRows]:
    """Yield the batches' rows in chunks. `widths` are as in `SlotNames`.

    `targets` is the length of a label, if it is a vector. Rows of weight 0 are left out, so they
    affect neither the bins nor the counts.
    """
    for batch in rechunked(batches):
        if WEIGHT in batch.schema.names:
            kept = reading.to_floats(batch[WEIGHT]) != 0
            batch = batch if kept.all() else batch.filter(kept)
        if len(batch):
            batch = _unpacked(batch, packs) if packs else batch
            invalid = _inspect(batch, widths, targets)
            yield invalid or _split_validation(_labelled(batch, targets), widths, *invalid.widths)


def label_values(labels: pa.Array) -> np.ndarray:
    """Return numeric labels as float64 (rows,), or vectors as (rows, k). It may be read-only."""
    if pa.types.is_fixed_size_list(labels.type):
        return reading.to_floats(labels.flatten()).reshape(-1, labels.type.list_size)
    return reading.to_floats(labels)


def label_array(values: np.ndarray) -> pa.Array:
    """Return the labels that have these `label_values`."""
    flat = pa.array(values.ravel() + 0.0)  # Adding 0.0 turns -0.0 into 0.0.
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def label_words(labels: pa.Array) -> np.ndarray:
    """Return a uint64 for each label, which is equal where the labels are."""
    if reading.is_text(labels):
        return hash_strings(labels)
    columns = np.atleast_2d(label_values(labels).view(np.uint64).T)
    return reduce(lambda words, column: mix(words) + column, columns)


def rechunked(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join small batches and cut large ones, since a chunk is the unit of memory and overhead."""
    held, held_bytes = [], 0
    for batch in batches:
        row_bytes = max(batch.nbytes, 1) / max(len(batch), 1)
        wanted = min(max(_CHUNK_ROWS * row_bytes, _CHUNK_BYTES), _MOST_CHUNK_BYTES)
        step = math.ceil(wanted / row_bytes)
        for start in range(0, len(batch), step):
            held.append(batch.slice(start, step))
            held_bytes += held[-1].nbytes
            if held_bytes >= wanted * 0.9:  # A full slice should not wait for the next.
                yield pa.concat_batches(held)
                held, held_bytes = [], 0
    if held:
        yield pa.concat_batches(held)


def _unpacked(batch: pa.RecordBatch, packs: Packs) -> pa.RecordBatch:
    features = {
        f"f{n}": column for n, column in enumerate(unpacked(_feature_columns(batch), packs))
    }
    return pa.record_batch(features | {r: batch[r] for r in ROLES if r in batch.schema.names})


def _feature_columns(batch: pa.RecordBatch) -> list[pa.Array]:
    """Return the feature columns, with the fields of a flattened vector joined again."""
    columns, fields = [], reading.VECTOR_FIELDS
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if name not in ROLES:
            columns.append(column)
        if name.endswith(f"_{fields[-1]}"):
            parts = columns[-len(fields) :]
            columns[-len(fields) :] = [
                pa.StructArray.from_arrays(parts, fields, mask=parts[0].is_null())
            ]
    return columns


def _labelled(batch: pa.RecordBatch, targets: int) -> pa.RecordBatch:
    """Return the batch with its labels as `Rows` has them."""
    if reading.is_text(labels := batch[LABEL]):
        return batch
    values = _vectors(labels, targets) if targets else reading.to_floats(labels)
    if CENSOR in batch.schema.names:
        values = np.column_stack([values, reading.to_floats(batch[CENSOR])])
    return batch.set_column(batch.schema.names.index(LABEL), LABEL, label_array(values))


def _vectors(labels: pa.Array, targets: int) -> np.ndarray:
    numbers = reading.read_columns([labels], [targets]).numbers
    return numbers.columns(np.arange(targets), 0, len(labels)).astype(float)


def _inspect(batch: pa.RecordBatch, widths: Sequence[int], targets: int) -> InvalidRows:
    counts: Counter[str | int] = Counter()
    for role in (role for role in ROLES if role in batch.schema.names):
        counts[role] = batch[role].null_count
        if role == LABEL and targets:
            counts[RAGGED] = reading.misfits([batch[role]], [targets]).get(0, 0) - counts[role]
            if not counts[role] + counts[RAGGED]:
                counts[role] = int((~np.isfinite(_vectors(batch[role], targets))).any(axis=1).sum())
        elif role == CENSOR:
            counts[role] = int((~np.isin(reading.to_floats(batch[role]), (0, 1))).sum())
        elif role in (LABEL, WEIGHT, OFFSET) and not reading.is_text(batch[role]):
            values = reading.to_floats(batch[role])
            valid = np.isfinite(values) & (values >= 0) if role == WEIGHT else np.isfinite(values)
            counts[role] = int((~valid).sum())
    columns = _feature_columns(batch)
    if widths or not reading.is_vector(columns):
        counts.update(reading.misfits(columns, widths))
        return InvalidRows(
            +counts, frozenset([sum(max(width, 1) for width in widths) or len(columns)])
        )
    counts["features"] = columns[0].null_count
    return InvalidRows(+counts, frozenset(reading.widths_of(columns[0])))


def _split_validation(batch: pa.RecordBatch, widths: Sequence[int], width: int) -> Rows:
    widths = [width] if reading.is_vector(_feature_columns(batch)) else widths
    if VALIDATION not in batch.schema.names:
        return _read(batch, widths, np.uint64(0))
    validation = _read(batch.filter(batch[VALIDATION]), widths, _HELD_OUT)
    training = _read(batch.filter(pc.invert(batch[VALIDATION])), widths, np.uint64(0))
    return replace(training, validation=validation)


def _read(batch: pa.RecordBatch, widths: Sequence[int], salt: np.uint64) -> Rows:
    features, labels = reading.read_columns(_feature_columns(batch), widths), batch[LABEL]
    hashes = mix(features.hashes() + salt) + label_words(labels)
    weights, offsets = (
        reading.to_floats(batch[name]).copy() if name in batch.schema.names else None
        for name in (WEIGHT, OFFSET)
    )
    for given in weights, offsets:
        if given is not None:
            hashes = mix(hashes) + given.view(np.uint64)
    hashes, groups = mix(hashes), None
    if GROUP in batch.schema.names:
        groups = batch[GROUP].to_numpy().astype(np.uint64)
        hashes ^= groups
    compact = Features(features.numbers.compacted(), features.text)
    was_sparse = isinstance(features.numbers, SparseMatrix)
    return Rows(compact, labels, weights, offsets, groups, hashes, was_sparse)

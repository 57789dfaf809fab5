"""A digest of a stage's content, which a trip through JSON and Parquet leaves as it was."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def checksum(plain: Any, table: pa.Table | None) -> str:
    """Return the SHA-256 of plain JSON values and a table's columns. Saved models hold it."""
    digest = hashlib.sha256(json.dumps(json.loads(json.dumps(plain)), sort_keys=True).encode())
    if table is not None:
        for name in sorted(table.column_names):
            for part in _parts(table[name].combine_chunks()):
                digest.update(part)
    return digest.hexdigest()


def _parts(column: pa.Array) -> Iterator[bytes]:
    """Yield bytes that depend on the values alone, not on their width or the bits of a NaN."""
    yield column.is_valid().to_numpy(zero_copy_only=False).tobytes()
    column = column.drop_null()
    if pa.types.is_nested(column.type):
        yield from _parts(pc.list_value_length(column))
        yield from _parts(column.flatten())
    elif column.type in (pa.string(), pa.large_string()):
        yield json.dumps(column.to_pylist()).encode()
    elif pa.types.is_floating(column.type):
        values = column.to_numpy().astype("<f8")
        yield np.where(np.isnan(values), np.nan, values).tobytes()
    else:
        yield column.cast(pa.int64()).to_numpy().astype("<i8").tobytes()

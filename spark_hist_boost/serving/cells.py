"""Cells that a CSV reader left as text, where training had times, booleans or numbers.

Each function gives floats, with NaN for a cell that it cannot read. Whoever calls it knows which
cells are missing, and names the first of the others.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data import times
from spark_hist_boost.data.features import to_floats

_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"


def present(cells: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Without outer spaces, and null where a cell is empty or one of `missing`."""
    cells = pc.utf8_trim_whitespace(cells)
    tokens = pa.array(["", "NAN", *(token.upper() for token in missing)])
    return pc.if_else(pc.is_in(pc.utf8_upper(cells), tokens), None, cells)


def read_booleans(cells: pa.Array) -> np.ndarray:
    return to_floats(pc.index_in(pc.utf8_lower(cells), pa.array(["false", "true"])))


def read_numbers(cells: pa.Array) -> np.ndarray:
    """Only with a decimal point and no grouping: `1,234` has two readings."""
    numbers = to_floats(pc.if_else(pc.match_substring_regex(cells, _NUMBER), cells, None))
    return np.where(np.isnan(numbers), read_booleans(cells), numbers)


def read_times(cells: pa.Array, pattern: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Seconds since 1970, and which cells have a zone. Those are instants, the rest readings."""
    signs = pc.struct_field(pc.extract_regex(cells, times.DATE), "sign")
    zoned = pc.or_(pc.not_equal(signs, ""), pc.match_substring_regex(cells, "(?i)(z|utc|gmt)$"))
    return to_floats(times.read_times(cells, pattern)).copy(), np.asarray(zoned.fill_null(False))

"""Cells that a CSV reader left as text, where training had times, booleans or numbers.

Each function gives floats, with NaN for a cell that it cannot read. Whoever calls it knows which
cells are missing, and names the first of the others.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data import times
from spark_hist_boost.data.features import to_floats

_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_WITH_COMMA = r"^([^.]*|[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?)$"  # a point may only group
_DIGITS = {"yyyy": "%Y", "yy": "%y", "MM": "%m", "dd": "%d", "HH": "%H", "mm": "%M", "ss": "%S"}


def present(cells: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Without outer spaces, and null where a cell is empty or one of `missing`."""
    cells = pc.utf8_trim_whitespace(cells)
    tokens = pa.array(["", "NAN", *(token.upper() for token in missing)])
    return pc.if_else(pc.is_in(pc.utf8_upper(cells), tokens), None, cells)


def read_booleans(cells: pa.Array) -> np.ndarray:
    return to_floats(pc.index_in(pc.utf8_lower(cells), pa.array(["false", "true"])))


def read_numbers(cells: pa.Array, *, decimal_comma: bool = False) -> np.ndarray:
    """Under a decimal point no grouping is read, since `1,234` might come from another file."""
    if decimal_comma:
        plain = pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", ".")
        cells = pc.if_else(pc.match_substring_regex(cells, _WITH_COMMA), plain, None)
    numbers = to_floats(pc.if_else(pc.match_substring_regex(cells, _NUMBER), cells, None))
    return np.where(np.isnan(numbers), read_booleans(cells), numbers)


def read_times(cells: pa.Array, pattern: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Seconds since 1970, and which cells have a zone. Those are instants, the rest readings."""
    seconds = to_floats(times.read_times(cells, pattern)).copy()
    if pattern and is_compact(pattern):
        digits = pc.if_else(pc.equal(pc.utf8_length(cells), len(pattern)), cells, None).to_pandas()
        form = re.sub("|".join(_DIGITS), lambda field: _DIGITS[field[0]], pattern)
        found = to_floats(pa.array(pd.to_datetime(digits, format=form, errors="coerce")))
        seconds = np.where(np.isnan(seconds), found, seconds)
    signs = pc.struct_field(pc.extract_regex(cells, times.DATE), "sign")
    zoned = pc.or_(pc.not_equal(signs, ""), pc.match_substring_regex(cells, "(?i)(z|utc|gmt)$"))
    return seconds, np.asarray(zoned.fill_null(False))


def is_compact(pattern: str) -> bool:
    """Whether it gives only digits, as yyyyMMdd does. A CSV reader takes those for a number."""
    return bool(re.fullmatch(f"({'|'.join(_DIGITS)})+", pattern))


def as_digits(numbers: pa.Array, length: int) -> pa.Array:
    """With the leading zeros that the numbers lost."""
    cells = [None if np.isnan(own) else f"{own:0{length}.15g}" for own in to_floats(numbers)]
    return pa.array(cells, pa.string())

"""Parsing the text cells that stand where training had numbers, booleans or times.

A parser returns floats, with NaN for a cell that it cannot read. Its caller knows which cells are
missing, and reports the first of the others.
"""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data import times
from spark_hist_boost.data.features import to_floats
from spark_hist_boost.data.zones import to_instants

_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_GAPS = "'\u2019 \u00a0\u202f\u2009"  # These may group digits under either decimal mark.
# This maps a field of Spark's time patterns, or else its first letter, to strptime's directive.
_FIELDS = {
    **{"y": "%Y", "yy": "%y", "M": "%m", "MMM": "%b", "MMMM": "%B", "d": "%d", "D": "%j"},
    **{"H": "%H", "h": "%I", "a": "%p", "m": "%M", "s": "%S", "S": "%f"},
    **dict.fromkeys("XxZ", "%z"),
}


def present(cells: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Trim the cells, and make those null that are empty or among `missing`."""
    cells = pc.utf8_trim_whitespace(cells)
    tokens = pa.array(["", "NAN", *(token.upper() for token in missing)])
    return pc.if_else(pc.is_in(pc.utf8_upper(cells), tokens), None, cells)


def read_booleans(cells: pa.Array) -> np.ndarray:
    """Parse `false` and `true`, in any letter case, as 0 and 1."""
    return to_floats(pc.index_in(pc.utf8_lower(cells), pa.array(["false", "true"])))


def read_numbers(cells: pa.Array, mark: str | None = None) -> np.ndarray:
    """Parse numbers. An unknown decimal `mark` is a point, and then `1,234` is not read."""
    point, group = mark or ".", f"[{'.' if mark == ',' else ','}{_GAPS}]"
    plain = pc.replace_substring(cells, "\u2212", "-")
    grouped = rf"^[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+([{point}]\d*)?$"
    joined = pc.replace_substring_regex(plain, group, "")
    plain = pc.if_else(pc.match_substring_regex(plain, grouped), joined, plain)
    if mark == ",":
        plain = pc.replace_substring(pc.replace_substring(plain, ".", " "), ",", ".")
    elif mark is None:
        plain = pc.if_else(pc.match_substring_regex(cells, r"^\D?\d+,\d{3}$"), None, plain)
    numbers = to_floats(pc.if_else(pc.match_substring_regex(plain, _NUMBER), plain, None))
    return np.where(np.isnan(numbers), read_booleans(cells), numbers)


def numbers_among(missing: Sequence[str]) -> list[float]:
    """Return the missing-value tokens that are numbers, since a parsed -999 has no spelling."""
    return [float(token) for token in missing if re.fullmatch(r"[-+]?\d+(\.\d*)?", token)]


def read_times(cells: pa.Array, pattern: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the times, and which cells have a zone. Those are instants, the rest readings."""
    seconds = to_floats(times.read_times(cells, pattern))
    if pattern:
        unread = pc.if_else(np.isnan(seconds), cells, None).dictionary_encode()
        parsed = [_parse_by_pattern(cell, pattern) for cell in unread.dictionary.to_pylist()]
        seconds = np.fmin(seconds, to_floats(pa.array(parsed, "double").take(unread.indices)))
    return seconds.copy(), _have_zones(cells)


def read_instants(cells: pa.Array, pattern: str | None, zone: str) -> pa.Array:
    """Parse timestamps for the jobs. A time that has no zone is in the given one."""
    found = times.read_times(cells, pattern)
    if zone == "UTC":
        return found
    readings = np.floor(np.nan_to_num(to_floats(found)))
    shifts = np.where(_have_zones(cells), 0, to_instants(readings, zone)[0] - readings)
    return pc.add(found, pa.array(np.rint(shifts).astype("timedelta64[s]")))


def _have_zones(cells: pa.Array) -> np.ndarray:
    signs = pc.struct_field(pc.extract_regex(cells, times.DATE), "sign")
    zoned = pc.or_(pc.not_equal(signs, ""), pc.match_substring_regex(cells, "(?i)(z|utc|gmt)$"))
    return np.asarray(zoned.fill_null(False))


def _parse_by_pattern(cell: str, pattern: str) -> float | None:
    """Parse a spelling that only its pattern describes, as the jobs have Spark do."""

    def translated(field: re.Match) -> str:
        return _FIELDS.get(field[0], _FIELDS.get(field[1], "%?")) if field[1] else field[2]

    form = re.sub(r"([a-zA-Z])\1*|'([^']*)'", translated, pattern.replace("%", "%%"))
    try:
        time = datetime.strptime(cell, form)
    except (ValueError, re.error):
        return None
    if is_compact(pattern) and len(cell) != len(pattern):  # strptime would take 2024111 too.
        return None
    # Spark's two-digit years are all in this century, and its times of day on 1970-01-01.
    year = time.year if "%Y" in form else 2000 + time.year % 100 if "%y" in form else 1970
    return time.replace(year, tzinfo=time.tzinfo or UTC).timestamp()


def is_compact(pattern: str) -> bool:
    """Return whether a pattern gives only digits, which a CSV reader takes for a number."""
    return bool(re.fullmatch("(yy|MM|dd|DDD|HH|mm|ss|SSS)+", pattern))


def as_digits(numbers: pa.Array, length: int) -> pa.Array:
    """Write numbers as text, with the leading zeros that they lost."""
    if not pa.types.is_integer(numbers.type):
        numbers = pa.array([None if np.isnan(x) else f"{x:.15g}" for x in to_floats(numbers)])
    return pc.utf8_lpad(numbers.cast(pa.string()), length, "0")

"""Parsing the text cells that stand where training had numbers, booleans or times.

A parser returns floats, with NaN for a cell that it cannot read. Its caller knows which cells are
missing, and reports the first of the others.

Times are float64 seconds since 1970, as features hold them. An *instant* is a point in time. A
*reading* is what the clocks of some zone show, counted as if it were in UTC. `to_clock` and
`to_instants` convert between the two, as Spark does.
"""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data import times
from spark_hist_boost.data.features import to_floats
from spark_hist_boost.errors import InputError

DAY = 86_400
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_GAPS = "'\u2019 \u00a0\u202f\u2009"  # These may group digits under either decimal mark.
# This maps a field of Spark's time patterns, or else its first letter, to strptime's directive.
_FIELDS = {
    **{"y": "%Y", "yy": "%y", "M": "%m", "MMM": "%b", "MMMM": "%B", "d": "%d", "D": "%j"},
    **{"H": "%H", "h": "%I", "a": "%p", "m": "%M", "s": "%S", "S": "%f"},
    **dict.fromkeys("XxZ", "%z"),
}
_FARTHEST = 7e9  # pandas ends 292 years from 1970, and no zone's rules change near there.
_OFFSET = re.compile(r"Z|(?:GMT|UTC?)?([-+])(\d\d?):?(\d\d)?(?::?(\d\d))?|UT")
# Spark takes these short zone names from Java. Those that the tz database has are left out.
_SHORT_NAMES = {
    **{"ACT": "Australia/Darwin", "AET": "Australia/Sydney", "AGT": "America/Buenos_Aires"},
    **{"ART": "Africa/Cairo", "AST": "America/Anchorage", "BET": "America/Sao_Paulo"},
    **{"BST": "Asia/Dhaka", "CAT": "Africa/Harare", "CNT": "America/St_Johns"},
    **{"CST": "America/Chicago", "CTT": "Asia/Shanghai", "EAT": "Africa/Addis_Ababa"},
    **{"ECT": "Europe/Paris", "IET": "America/Indianapolis", "IST": "Asia/Kolkata"},
    **{"JST": "Asia/Tokyo", "MIT": "Pacific/Apia", "NET": "Asia/Yerevan"},
    **{"NST": "Pacific/Auckland", "PLT": "Asia/Karachi", "PNT": "America/Phoenix"},
    **{"PRT": "America/Puerto_Rico", "PST": "America/Los_Angeles"},
    **{"SST": "Pacific/Guadalcanal", "VST": "Asia/Ho_Chi_Minh"},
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


def to_clock(instants: np.ndarray, zone: str) -> np.ndarray:
    """Return the readings of the zone's clocks at these instants."""
    return _shifted(instants, _utc_offsets(instants, zone))


def to_instants(readings: np.ndarray, zone: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and last instant with each reading. They differ where clocks went back.

    A reading that the clocks skipped gets the offset from before the change, as in Spark.
    """
    before, after = (_utc_offsets(readings + days * DAY, zone) for days in (-1, 1))
    fits_before, fits_after = (_utc_offsets(readings - x, zone) == x for x in (before, after))
    first = np.where(fits_after & ~fits_before, after, before)
    return _shifted(readings, -first), _shifted(readings, -np.where(fits_after, after, before))


def _shifted(times: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Add in whole microseconds, so that the sum has the bits which training read."""
    return np.where(seconds == 0, times, (np.round(times * 1e6) + seconds * 1e6) / 1e6)


def _utc_offsets(instants: np.ndarray, zone: str) -> np.ndarray:
    seconds = np.floor(np.nan_to_num(instants).clip(-_FARTHEST, _FARTHEST)).astype(np.int64)
    in_utc = pd.DatetimeIndex(seconds.astype("datetime64[s]"), tz="UTC")
    try:
        return in_utc.tz_convert(_zone(zone)).tz_localize(None).asi8 - seconds
    except KeyError:
        raise InputError(f"Python knows no time zone '{zone}'. Upgrade pytz and tzdata.") from None


def _zone(name: str) -> str | tzinfo:
    if not (offset := _OFFSET.fullmatch(name)):
        return _SHORT_NAMES.get(name, name)
    hours, minutes, seconds = (int(part or 0) for part in offset.groups()[1:])
    size = timedelta(hours=hours, minutes=minutes, seconds=seconds)
    return timezone(-size if offset[1] == "-" else size)

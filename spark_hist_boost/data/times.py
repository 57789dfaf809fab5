"""Parsing dates and times that are written as text, for the command and for local scoring.

A cell is cut into its day, which `strptime` reads once for each distinct one, and its time of day.
Most spellings have one meaning. A day such as 01/02/2024 needs a pattern, which gives the order of
its numbers. A time without a zone is in UTC.
"""

import re
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DAY_FIRST, MONTH_FIRST, YEAR_FIRST, TIME_OF_DAY = "d/M/yyyy", "M/d/yyyy", "yyyy/M/d", "H:mm"

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = (
    r"\d{4}[-./]\d\d?[-./]\d\d?|\d\d?[-./]\d\d?[-./](?:\d{4}|\d\d)"
    r"|(?:19|20)\d\d-(?:0[1-9]|1[0-2])"  # a month, but not the season 2019-20
    rf"|\d\d?(?:st|nd|rd|th)?(?:[-./ ]+\pL{{3,9}}[-./, ]+|{_MONTH})(?:\d{{4}}|\d\d)"
    rf"|\d{{4}}[-/ ]{_MONTH}[-/ ]\d\d?|{_MONTH}[-./ ]+(?:\d\d?(?:st|nd|rd|th)?[-/, ]+)?\d{{4}}"
)
_CLOCK = (
    r"(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r"\pZ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?"
)
# A cell that matches is meant as a date, though it may have an impossible day or trailing text.
DATE = rf"(?i)^(?:[a-z]{{3,9}},? )??(?P<day>{_DAY})(?:[-T,:_ ]+{_CLOCK}(?P<rest>.*))?$"
_PLAIN_FORMATS = ["%Y %m %d", "%Y %m", "%d %b %Y", "%d %b %y", "%b %d %Y", "%Y %b %d", "%b %Y"]


def read_times(cells: pa.Array, pattern: str | None = None) -> pa.Array:
    """Return timestamps in microseconds, with a null for each cell that is no date or time.

    `pattern` is in Spark's syntax. If it has no day, the cells are times of day on 1970-01-01.
    """
    if pattern and not re.search("[yYMdD]", pattern):
        cells = pc.replace_substring_regex(cells, r"^(\d+:|\d+\.\d+\.)", r"1970-01-01 \1")
    parts = pc.extract_regex(cells, DATE)
    is_dated, parts = parts.is_valid(), parts.drop_null()
    written = parts.field("day").dictionary_encode()
    days = pa.array([_day(day, pattern) for day in written.dictionary.to_pylist()], pa.date32())
    times = pc.add(days.take(written.indices).cast(pa.timestamp("us")), _since_midnight(parts))
    return pc.replace_with_mask(pa.nulls(len(cells), times.type), is_dated, times)


@lru_cache(maxsize=1 << 17)
def _day(text: str, pattern: str | None) -> date | None:
    fields = " ".join(re.findall(r"(?i)\d+|(?<![a-z])[a-z]{3}", text))  # 1st June is "1 Jun"
    order = " ".join(
        f"%{unit}" for unit in dict.fromkeys(re.findall("[ymd]", str(pattern).lower()))
    )
    ordered = [order.replace("y", "Y"), order] if len(order.split()) == 3 else []
    for form in [*ordered, *_PLAIN_FORMATS]:
        with suppress(ValueError):
            day = datetime.strptime(fields, form).date()
            is_short = "%y" in form and "yy" in re.findall("y+", pattern or "")
            return day.replace(2000 + day.year % 100) if is_short else day  # as Spark reads yy
    if not pattern and _day(text, DAY_FIRST) == _day(text, MONTH_FIRST):
        return _day(text, DAY_FIRST)
    return None


def _since_midnight(parts: pa.StructArray) -> pa.Array:
    """Return each time of day in UTC, or null where it is impossible."""

    def number(name: str, prefix: str = "0") -> np.ndarray:
        return pc.binary_join_element_wise(prefix, parts.field(name), "").cast("double").to_numpy()

    def has(name: str, letter: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(parts.field(name), f"(?i){letter}"))

    hour, minute, second = number("hour"), number("minute"), number("second")
    is_wrong = (hour * 60 + minute > 24 * 60) | (minute > 59) | (second > 60) | has("rest", ".")
    is_wrong |= has("half", "a") & (hour > 12)
    hour = np.where(has("half", "m"), hour % 12 + 12 * has("half", "p"), hour)
    offset = (number("hours") * 60 + number("minutes")) * np.where(has("sign", "-"), -1, 1)
    seconds = (hour * 60 + minute - offset) * 60 + second + number("fraction", "0.")
    return pa.array(np.rint(seconds * 1e6).astype("timedelta64[us]"), mask=is_wrong)

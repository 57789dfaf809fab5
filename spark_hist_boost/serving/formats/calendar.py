"""The parts of dates and times, as terms. They are those of `data/derived.py`.

A zone's offsets are written into the formula, so the answer depends neither on the zone of a Spark
session nor on the rules that a JVM knows.
"""

from functools import cache

import numpy as np

from spark_hist_boost.data.derived import THURSDAY, Calendar
from spark_hist_boost.data.zones import DAY, to_clock
from spark_hist_boost.serving.formats.terms import Term, at_most, floor, step, where

_FARTHEST = 1e13 - 1e-3  # Larger numbers of seconds are not times.
_CYCLE_YEARS, _CYCLE_DAYS = 400, 146_097  # The calendar repeats after these.
_ZONE_DAYS = 82_000  # No offset changes further from 1970.


def calendar_parts(calendar: Calendar, seconds: Term) -> list[Term]:
    """Return the calendar's parts of a time."""
    time = where(at_most(seconds, _FARTHEST), seconds, np.nan)
    time = floor(where(at_most(-seconds, _FARTHEST), time, np.nan))
    if calendar.zone:
        time = time + step(time, *_offsets(calendar.zone))
    days = floor(time / DAY)
    in_cycle = _remainder(days, _CYCLE_DAYS)
    starts = np.arange(_CYCLE_YEARS).astype("datetime64[Y]").astype("datetime64[D]").astype(float)
    months = np.arange(12 * _CYCLE_YEARS)
    firsts = months.astype("datetime64[M]").astype("datetime64[D]").astype(float)
    parts = {
        "hour": floor((time - days * DAY) / 60) / 60,
        "weekday": _remainder(days + THURSDAY, 7),
        "dayOfYear": in_cycle - step(in_cycle, starts, starts - 1),
        "month": step(in_cycle, firsts, months % 12 + 1.0) + in_cycle * 0,  # NaN stays NaN.
    }
    return [parts[name] for name in calendar.parts]


def _remainder(number: Term, divisor: int) -> Term:
    return number - floor(number / divisor) * divisor


@cache
def _offsets(zone: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the instants from which each of a zone's offsets holds, and those offsets."""

    def offset(instants: np.ndarray) -> np.ndarray:
        return np.rint(to_clock(instants, zone) - instants)

    days = np.arange(-_ZONE_DAYS, _ZONE_DAYS) * float(DAY)
    changes = np.flatnonzero(np.diff(offset(days)))
    before, after = days[changes], days[changes + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        is_old = offset(middle) == offset(before)
        before, after = np.where(is_old, middle, before), np.where(is_old, after, middle)
    starts = np.append(days[0], after)
    return starts, offset(starts)

"""Time zones, with the names and the rules that Spark gives them.

Times are float64 seconds since 1970, as features hold them. An *instant* is a point in time. A
*reading* is what the clocks of some zone show, counted as if it were in UTC. `to_clock` and
`to_instants` convert between the two.
"""

import re
from datetime import timedelta, timezone, tzinfo
from functools import lru_cache

import numpy as np
import pandas as pd

from spark_hist_boost.errors import InputError

DAY = 86_400
_FARTHEST = 7e9  # pandas ends 292 years from 1970, and no zone's rules change near there.
_BLOCK_DAYS = 512  # Offsets are looked up and kept for this many days at a time.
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


def steady_offset(seconds: float, zone: str) -> int | None:
    """Return the zone's offset from UTC around one instant or reading, or None near a change."""
    block, day = divmod(int(seconds // DAY), _BLOCK_DAYS)
    return _steady_offsets(block, zone)[day]


@lru_cache(maxsize=256)
def _steady_offsets(block: int, zone: str) -> list[int | None]:
    """Return `steady_offset` by day. It holds from the day before to the end of the day after."""
    days = np.arange(block * _BLOCK_DAYS - 1, (block + 1) * _BLOCK_DAYS + 2)
    around = np.lib.stride_tricks.sliding_window_view(_utc_offsets(days * float(DAY), zone), 4)
    return [offsets[0] if len(set(offsets)) == 1 else None for offsets in around.tolist()]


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

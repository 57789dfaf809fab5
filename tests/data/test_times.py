from datetime import datetime

import pyarrow as pa
import pytest

from spark_hist_boost.data.times import DAY_FIRST, MONTH_FIRST, TIME_OF_DAY, YEAR_FIRST, read_times


def read(cells, pattern=None):
    return read_times(pa.array(cells, pa.string()), pattern).to_pylist()


def test_common_spellings_need_no_pattern():
    days = ["2024-01-27", "2024/1/27", "2024.01.27", "27 Jan 2024", "27-JAN-24", "27JAN2024"]
    days += ["January 27, 2024", "Jan. 27th 2024", "Saturday, 27 January 2024", "2024-Jan-27"]
    assert read(days) == [datetime(2024, 1, 27)] * len(days)
    clocks = ["T18:00:00Z", " 18.00.00", " 6:00 PM", ", 6:00:00\u202fpm", "T19:30:00.000+01:30"]
    clocks += [" 13:00-05", ":18:00:00 +0000", " 18:00 UTC"]
    cells = [day + clock for day in days for clock in clocks]
    assert read(cells) == [datetime(2024, 1, 27, 18)] * len(cells)
    assert read(["2024-09", "Sept 2024", "1 September 2024"]) == [datetime(2024, 9, 1)] * 3
    months = [datetime(2024, month, 1) for month in range(1, 13)]
    assert read([f"{month:%B %d, %Y}" for month in months]) == months


def test_the_ends_of_the_day_and_of_the_calendar():
    assert read(["2024-01-27 12:05 AM", "2024-01-27 24:00", "9999-12-31 23:59:59.999999"]) == [
        datetime(2024, 1, 27, 0, 5),
        datetime(2024, 1, 28),
        datetime.max,
    ]


def test_what_is_no_time_is_null():
    cells = ["2024-02-30", "2024-31-01", "0000-00-00", "2024-01-27 25:00", "2024-01-27 10:61"]
    cells += ["2024-01-27 10:00 EST", "27 Foo 2024", "20240127", "18:00", "1.5", "", None]
    for pattern in (None, DAY_FIRST, MONTH_FIRST, YEAR_FIRST):
        assert read(cells, pattern) == [None] * len(cells)
    assert read([]) == []


@pytest.mark.parametrize(
    ("cell", "pattern", "expected"),
    [
        ("01/02/2024", None, None),
        ("02/02/2024", None, datetime(2024, 2, 2)),
        ("01/02/2024", DAY_FIRST, datetime(2024, 2, 1)),
        ("1.2.99 10:30", "d.M.yyyy", datetime(1999, 2, 1, 10, 30)),
        ("1/2/99", "M/d/yy", datetime(2099, 1, 2)),
        ("01-02-2024", MONTH_FIRST, datetime(2024, 1, 2)),
        ("27/01/2024", MONTH_FIRST, None),
        ("2024-01-02", DAY_FIRST, datetime(2024, 1, 2)),
        ("24/01/02", YEAR_FIRST, datetime(2024, 1, 2)),
        ("2024-01-02", "yyyy-dd-MM", datetime(2024, 2, 1)),
        ("18.00.00", TIME_OF_DAY, datetime(1970, 1, 1, 18)),
        ("6:30 pm", TIME_OF_DAY, datetime(1970, 1, 1, 18, 30)),
        ("18.00", TIME_OF_DAY, None),
    ],
)
def test_a_pattern_gives_the_order(cell, pattern, expected):
    assert read([None, cell, "x"], pattern) == [None, expected, None]

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from spark_hist_boost.data.derived import TIME_PARTS, Calendar


@given(
    st.floats(-5e8, 2e9).map(lambda seconds: round(seconds, 3)),
    st.sampled_from([None, "Asia/Kolkata", "America/New_York", "Australia/Lord_Howe"]),
)
def test_the_parts_are_those_that_the_zones_clocks_show(seconds, zone):
    time = datetime.fromtimestamp(seconds, ZoneInfo(zone) if zone else UTC)
    hour = (60 * time.hour + time.minute) / 60
    expected = [hour, time.weekday(), time.timetuple().tm_yday]
    assert Calendar(0, TIME_PARTS, zone).of(np.array([seconds])).tolist() == [expected]


def test_what_is_no_time_has_no_parts():
    assert np.isnan(Calendar(0, TIME_PARTS, "UTC").of(np.array([np.nan, np.inf, -1e300]))).all()

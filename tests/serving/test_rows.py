"""Whatever the short cut for one row accepts, it reads as the general rules do."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors

from spark_hist_boost.data.derived import TIME_PARTS, Calendar, TargetEncoding
from spark_hist_boost.data.features import Features, Row
from spark_hist_boost.data.matrix import DenseMatrix
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.local import LocalReader
from spark_hist_boost.serving.rows import UNUSUAL, RowReader
from spark_hist_boost.serving.schema import CellFormat, InputSchema, Kind
from tests.serving.test_conversion import matrix, reader_of

NAN, YORK = float("nan"), "America/New_York"
NOON = datetime(2024, 6, 1, 12, 30, 15, 123457)
NUMBERS = [None, NAN, 0.1, -999, True, 1e300, 2**53 + 1, Decimal("0.07"), np.float32(0.1)]
DAYS = [None, NAN, pd.NaT, date(2024, 6, 1), date(1950, 1, 2), NOON, pd.Timestamp(NOON)]
DAYS += [datetime(1969, 12, 31, 23, 59, 59, 5), datetime(2040, 7, 1), datetime(1850, 1, 1, 3)]
ISO = ["2024-06-01", "2024-06-01 12:30", "2024-01-02T12:30:15.123457"]
ZONED = [NOON.replace(tzinfo=ZoneInfo("Asia/Kolkata")), pd.Timestamp(NOON, tz=UTC)]
ZONED += ["2024-06-01T23:30:00Z", "2024-06-01 12:30-07:00"]
WORDS = [None, "red", "RED", "new", "", "NA"]
OTHERS = [" red", "1.5", "true", "2024-02-30", "2024-06-01 24:00", "1900-01-01", 10**400, b"red"]
OTHERS += [datetime(2024, 11, 3, 1, 30), datetime(2024, 3, 10, 2, 30), timedelta(1, 2, 3), [1.0]]
OTHERS += [pd.Timestamp("1960-01-01 00:00:00.000000001"), np.datetime64("2024-06-01"), pd.NA]


def read_both(local, row):
    """Return whether the short cut takes the row, having checked it against the general rules."""
    try:
        short = RowReader.of(local).read(row).features()
    except UNUSUAL:
        return False
    general = local.read_row(row)
    np.testing.assert_array_equal(matrix(short), matrix(general))
    for slot, words in local.reader.vocabularies.items():
        np.testing.assert_array_equal(short.codes(slot, words), general.codes(slot, words))
    return True


@pytest.mark.parametrize(
    ("reader", "usual"),
    [
        (reader_of(Kind.NUMBER), NUMBERS),
        (reader_of(Kind.NUMBER, cells=CellFormat(["-999"])), NUMBERS),
        (reader_of(Kind.FLOAT), NUMBERS),
        (reader_of(Kind.BOOLEAN), NUMBERS),
        (reader_of(Kind.TEXT, ["red", "Red "]), [*WORDS, NAN]),
        (reader_of(Kind.TEXT, ["NA", "red", "Red"], cells=CellFormat(["NA"])), WORDS),
        (reader_of(Kind.DATE, time_zone=YORK), DAYS + ISO),
        (reader_of(Kind.DATE, cells=CellFormat([], {"x": "yyyy-d-M"})), DAYS),
        (reader_of(Kind.DATE, cells=CellFormat(["1900-01-01"])), DAYS),
        (reader_of(Kind.TIMESTAMP_NTZ), DAYS + ISO),
        (reader_of(Kind.TIMESTAMP), DAYS + ISO + ZONED),
        (reader_of(Kind.TIMESTAMP, time_zone=YORK), DAYS + ISO + ZONED),
        (reader_of(Kind.INTERVAL), [None, timedelta(-1, 2, 3)]),
    ],
)
def test_a_cell_of_any_kind(reader, usual):
    local = LocalReader(reader)
    assert [cell for cell in usual if not read_both(local, {"id": "7", "x": cell})] == []
    for cell in (*NUMBERS, *DAYS, *ISO, *ZONED, *WORDS, *OTHERS):
        if not any(cell is other for other in usual):
            read_both(local, {"x": cell})


def test_vectors_and_positions():
    with_vector = LocalReader(FeatureReader(InputSchema(3, ["a", "v"], [], [0, 2])))
    unnamed = LocalReader(FeatureReader(InputSchema(2, [], [])))
    for vector in [1, None], (1.5, 2), np.array([0, 3]), Vectors.sparse(2, {1: 4.0}):
        assert read_both(with_vector, {"v": vector, "a": 9})
        assert read_both(unnamed, {"features": vector, "id": 1})
    assert read_both(with_vector, [1, 2, 3])
    for vector in [1], "ab", None, np.array(["2024-06-01"] * 2, "datetime64[ns]"), ["1", "2"]:
        assert not read_both(with_vector, {"v": vector, "a": 9})
    assert not read_both(with_vector, {"v": [1, 2], "a": 9, "features": [0, 0, 0]})


@pytest.mark.parametrize("zone", [None, "UTC", YORK, "Australia/Lord_Howe"])
def test_one_rows_derived_features_are_those_of_a_batch(zone):
    rng = np.random.default_rng(0)
    near_changes = np.array([[1730613600], [1712415600]]) + rng.uniform(-2e5, 2e5, (2, 40))
    seconds = [*rng.uniform(-3e9, 3e9, 20), *near_changes.ravel(), NAN, np.inf, 1e12, -1e12, -0.5]
    encoding = TargetEncoding(0, pa.array(sorted(seconds[:5])), rng.normal(size=(6, 2)))
    for times in np.array(seconds)[:, None], np.append(near_changes[0], NAN)[:, None]:
        for derivation in Calendar(0, TIME_PARTS, zone), encoding:
            by_row = [derivation.of_row(Row(row, {}, False)) for row in times]
            np.testing.assert_array_equal(by_row, derivation.columns(Features(DenseMatrix(times))))

"""Raw values in this process become the features of training, or an error names the column."""

import io
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors

from spark_hist_boost.data.features import CategoryIndex, find_categories
from spark_hist_boost.data.zones import to_instants
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.local import LocalReader, typed_column
from spark_hist_boost.serving.schema import CellFormat, InputColumn, Inputs, InputSchema, Kind

NAN, JUNE = np.nan, 1717200000.0  # 2024-06-01 00:00 in UTC
CSV = CellFormat(["NA", "?"])


def reader_of(kind, words=None, thresholds=None, **schema):
    """Return the reader of a model with the one column `x`."""
    kinds = {} if kind in (Kind.NUMBER, Kind.TEXT) else {0: kind}
    described = InputSchema(1, ["x"], [0] if kind is Kind.TEXT else [], kinds=kinds, **schema)
    return FeatureReader(described, {0: pa.array(words)} if words else {}, thresholds)


def matrix(features):
    return features.numbers.columns(np.arange(features.numbers.width), 0, len(features))


def read(reader, values):
    """Return the column's numbers, or its indices in the vocabulary. Single rows must agree."""

    def numbers(features):
        words = reader.vocabularies.get(0)
        return matrix(features)[:, 0] if words is None else features.codes(0, words)

    frame = pd.DataFrame({"other": 0, "x": values})
    found = numbers(LocalReader(reader).read_rows(frame))
    for value, number in zip(frame.x, found, strict=True):
        np.testing.assert_equal(numbers(LocalReader(reader).read_row([value])), number)
    return found


def test_a_category_is_its_exact_spelling_or_the_only_one_like_it():
    words = pa.array(["red", "US", "us", "Straße", "Zürich", "ΟΔΟΣ", " pad"])
    given = ["RED", "\tred\u00a0", "us", "Us", "STRASSE", "zu\u0308rich", "οδος", "pad", "Zurich"]
    indices = [0, 0, 2, None, 3, 4, 5, 6, None]
    assert find_categories(pa.array([*given, None]), words).to_pylist() == [*indices, None]
    assert [find_categories(pa.array([word]), words)[0].as_py() for word in given] == indices
    assert find_categories(pa.array(["RED"]), words, exact=True).to_pylist() == [None]
    assert find_categories(pa.array(["RED"]), words[:0]).to_pylist() == [None]


@pytest.mark.parametrize("exact", [False, True])
def test_an_index_of_many_categories_finds_the_same(exact):
    words = pa.array(["red", "US", "us", "Straße", "ΟΔΟΣ", " pad", *map(str, range(2000))])
    given = ["us", "Us", "STRASSE", "οδος", "pad", "7", "7", None, "\u00a0red"]
    given = pa.array([*given, *(f"{chr(code)}Red" for code in range(128))])
    expected = find_categories(given, words, exact=exact)
    assert find_categories(given, CategoryIndex(words), exact=exact).equals(expected)


@pytest.mark.parametrize(
    "dtype", [object, "category", "string", "string[pyarrow]", pd.ArrowDtype(pa.large_string())]
)
def test_text_in_any_dtype(dtype):
    values = pd.Series(["b", None, "A", "c"], dtype=dtype)
    np.testing.assert_equal(read(reader_of(Kind.TEXT, ["a", "b"]), values), [1, NAN, 0, NAN])


@pytest.mark.parametrize(
    "dtype", [object, "category", "Int64", "Float32", "int8[pyarrow]", "Sparse[float]", "boolean"]
)
def test_numbers_in_any_dtype(dtype):
    values = pd.Series([1, None, 0], dtype=dtype)
    np.testing.assert_equal(read(reader_of(Kind.NUMBER), values), [1, NAN, 0])


@pytest.mark.parametrize("dtype", [object, pd.ArrowDtype(pa.decimal128(38, 18))])
def test_decimals_round_to_the_nearest_double(dtype):
    cells = [f"{n / 100:.2f}" for n in range(1, 60)]
    values = pd.Series(list(map(Decimal, cells)), dtype=dtype)
    assert read(reader_of(Kind.NUMBER), values).tolist() == list(map(float, cells))


def test_doubles_round_as_the_floats_of_training_did():
    assert read(reader_of(Kind.FLOAT), [0.1, 1e300]).tolist() == [float(np.float32(0.1)), np.inf]


def test_booleans_as_text():
    values = ["TRUE", " false", None]
    np.testing.assert_equal(read(reader_of(Kind.BOOLEAN), values), [1, 0, NAN])


NINE = datetime(2024, 6, 1, 9)


@pytest.mark.parametrize(
    "values",
    [
        pd.Series([NINE, None]),
        pd.Series([NINE, None], dtype="datetime64[s]"),
        pd.Series([NINE, None], dtype="category"),
        pd.Series([NINE, None], dtype="timestamp[ms][pyarrow]"),
        pd.Series([NINE, None]).dt.tz_localize("Asia/Tokyo").dt.tz_convert("Europe/Paris"),
        pd.Series([NINE, pd.NaT], dtype=object),
        ["2024-06-01 09:00", ""],
        [" 2024-06-01T00:00:00Z ", None],
        ["2024-05-31 19:00:00-05:00", "NaN"],
    ],
)
def test_an_instant_in_any_form(values):
    reader = reader_of(Kind.TIMESTAMP, time_zone="Asia/Tokyo")
    np.testing.assert_equal(read(reader, values), [JUNE, NAN])


def test_objects_of_several_types_each_keep_their_meaning():
    values = pd.Series([date(2024, 6, 1), NINE, NINE.replace(tzinfo=UTC)], dtype=object)
    found = read(reader_of(Kind.TIMESTAMP, time_zone="GMT+9"), values)
    assert ((found - JUNE) / 3600).tolist() == [-9, 0, 9]


@pytest.mark.parametrize("value", [date(2024, 6, 1), datetime(2024, 6, 1, 23), "1 Jun 2024 18:00"])
def test_a_time_counts_as_its_day_where_training_had_dates(value):
    assert read(reader_of(Kind.DATE, time_zone="America/Lima"), [value]) == JUNE


def test_an_instant_on_two_days_is_refused_where_training_had_dates():
    midnight = pd.Series([pd.Timestamp("2024-06-01", tz="Asia/Tokyo")])
    assert read(reader_of(Kind.DATE, time_zone="JST"), midnight) == JUNE
    with pytest.raises(InputError, match=r"'x' was a date .* in UTC.* in Asia/Tokyo"):
        read(reader_of(Kind.DATE), midnight)


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe", "Pacific/Apia"])
def test_clock_readings_agree_with_pythons_own(zone):
    start, info = datetime(2011, 1, 1, 0, 15, 0, 123456), ZoneInfo(zone)
    readings = [start + timedelta(minutes=30 * step) for step in range(17_600)]
    first, last = to_instants(np.array(readings, "datetime64[us]").astype(int) / 1e6, zone)
    early, late = ([t.replace(tzinfo=info, fold=f).timestamp() for t in readings] for f in (0, 1))
    np.testing.assert_allclose(first, early, rtol=0, atol=5e-7)
    np.testing.assert_allclose(last, np.maximum(early, late), rtol=0, atol=5e-7)
    assert (first != last).any()


def test_a_repeated_hour_is_refused_only_where_it_changes_the_score():
    twice, first = [datetime(2024, 11, 3, 1, 30)], 1730611800.0
    beyond, between = ({0: np.array([first + gap])} for gap in (4000, 1800))
    zone = {"time_zone": "America/New_York"}
    assert read(reader_of(Kind.TIMESTAMP, thresholds=beyond, **zone), twice) == first
    for thresholds in between, None:
        with pytest.raises(InputError, match=r"'x' has 2024-11-03T01:30:00, which .* twice"):
            read(reader_of(Kind.TIMESTAMP, thresholds=thresholds, **zone), twice)


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        (Kind.DATE, 20240601, r"a date in training, not numeric \(int"),
        (Kind.TIMESTAMP, 1.7172e12, r"a timestamp in training, not numeric \(float"),
        (Kind.INTERVAL, 60, "an interval in training, not numeric"),
        (Kind.NUMBER, date(2024, 6, 1), "numeric in training, not a date"),
        (Kind.NUMBER, timedelta(1), "numeric in training, not an interval"),
        (Kind.TEXT, NINE, "a string in training, not a timestamp"),
        (Kind.DATE, pd.Period("2024-06"), "a date in training, not [Pp]eriod"),
        (Kind.DATE, "01/02/2024", "a date in training, not a string such as '01/02/2024'"),
        (Kind.DATE, "2024-02-30", "a date in training, not a string such as '2024-02-30'"),
        (Kind.DATE, "20240601", "a date in training, not a string"),
        (Kind.BOOLEAN, "maybe", "boolean in training, not a string such as 'maybe'"),
    ],
)
def test_another_type_is_refused_with_both(kind, value, message):
    reader = reader_of(kind)
    for data in pd.DataFrame({"x": [value]}), np.array([[value]]):
        with pytest.raises(InputError, match=f"'x' was {message}"):
            LocalReader(reader).read_rows(data)
    with pytest.raises(InputError, match=f"'x' was {message}"):
        LocalReader(reader).read_row([value])


def test_a_vector_cannot_hold_a_date():
    with pytest.raises(InputError, match="'x' was a date in training, not part of a numeric"):
        LocalReader(reader_of(Kind.DATE)).read_row(Vectors.dense(20240601))


def from_csv(*cells):
    return pd.read_csv(io.StringIO("\n".join(["n;x", *(f"0;{cell}" for cell in cells)])), sep=";").x


@pytest.mark.parametrize(
    ("kind", "cells", "written", "expected"),
    [
        (Kind.NUMBER, CSV, [" 1.5", "?", "1e3", "na"], [1.5, NAN, 1000, NAN]),
        (Kind.NUMBER, CellFormat(["-999"]), ["-999", "4"], [NAN, 4]),
        (Kind.BOOLEAN, CellFormat(["0"]), ["true", "false"], [1, 0]),
        (Kind.NUMBER, CSV, ["1,234.5", "1,234,567", "\u22121 234"], [1234.5, 1234567, -1234]),
        (Kind.NUMBER, CellFormat([], {}, {"x": "."}), ["1,234", "1.5"], [1234, 1.5]),
        (Kind.NUMBER, CellFormat([], {}, {"x": ","}), ["1,5", "1.234,5"], [1.5, 1234.5]),
        (Kind.TIMESTAMP, CSV, [" 2024-06-01 00:01 ", "?", "NA"], [JUNE + 60, NAN, NAN]),
        (Kind.DATE, CellFormat([], {"x": "d/M/yyyy"}), ["01/06/2024"], [JUNE]),
        (Kind.DATE, CellFormat([], {"x": "ddMMyyyy"}), ["01062024", ""], [JUNE, NAN]),
        (Kind.DATE, CellFormat([], {"x": "yyMMdd"}), ["990601"], [4083955200]),
        (Kind.TIMESTAMP, CellFormat([], {"x": "yyyyMMdd'T'HH"}), ["20240601T01"], [JUNE + 3600]),
        (Kind.TIMESTAMP, CellFormat([], {"x": "HHmm"}), ["0130", "1000"], [5400, 36000]),
    ],
)
def test_cells_of_a_file_are_read_as_the_jobs_read_them(kind, cells, written, expected):
    np.testing.assert_equal(read(reader_of(kind, cells=cells), from_csv(*written)), expected)


@pytest.mark.parametrize(
    ("kind", "cells", "cell"),
    [
        (Kind.NUMBER, CSV, "1,234"),
        (Kind.NUMBER, CSV, "1,5"),
        (Kind.NUMBER, CellFormat([], {}, {"x": ","}), "1.5"),
        (Kind.DATE, CellFormat([], {"x": "yyyyMMdd"}), "1717200000000"),
        (Kind.DATE, CellFormat([], {"x": "yyyyMMdd"}), "2024111"),
    ],
)
def test_a_cell_that_the_file_of_training_would_not_have_is_refused(kind, cells, cell):
    with pytest.raises(InputError, match=f"'x' was .* such as '0?{cell}'"):
        read(reader_of(kind, cells=cells), [cell])


def test_the_spaces_around_a_cell_do_not_make_two_categories_alike():
    reader = reader_of(Kind.TEXT, ["US", "us"], cells=CSV)
    np.testing.assert_equal(read(reader, from_csv(" us", " US", "Us")), [1, 0, NAN])


def test_categories_that_pandas_took_for_numbers_or_booleans():
    reader = reader_of(Kind.TEXT, ["007", "01", "1", "12", "A3", "False"], cells=CSV)
    np.testing.assert_equal(read(reader, from_csv("007", "", "12", "5")), [0, NAN, 3, NAN])
    np.testing.assert_equal(read(reader, from_csv("False", "True")), [5, NAN])
    with pytest.raises(InputError, match=r"'x' .* '01', '1'.*dtype=str"):
        read(reader, from_csv("01"))
    in_pieces = pd.Series([7, "007", "A3", 12.0, 5, None])  # as pandas types a long file
    np.testing.assert_equal(read(reader, in_pieces), [0, 0, 4, 3, NAN, NAN])


def test_a_category_that_pandas_took_for_nan_is_not_scored_as_missing():
    reader = reader_of(Kind.TEXT, ["Brick", "None", "2"], cells=CSV)
    np.testing.assert_equal(read(reader, ["None", None]), [1, NAN])
    for other in "Brick", "2":
        with pytest.raises(InputError, match=r"'x' has the category 'None'.*keep_default_na=False"):
            read(reader, from_csv(other, "None"))


def vectors_of(names, values):
    """Describe a vector column whose slot `code` is nominal."""
    nominal = {names.index("code"): values}
    return Inputs([InputColumn("v", Kind.VECTOR, "vector", 2, names, nominal)], "v", True)


@pytest.mark.parametrize(
    "make", [Vectors.dense, lambda x: Vectors.sparse(2, {1: x[1]} | ({0: x[0]} if x[0] else {}))]
)
@pytest.mark.parametrize(
    ("trained", "given", "codes"),
    [
        (["a", "b", "c"], ["c", "new", "A"], [2, NAN, 0]),
        (["a", "b", "__unknown"], ["new", "b", "a"], [2, 1, 0]),
        (["a", "b", "__unknown"], ["b", "a", "__unknown"], [1, 0, 2]),
        (["a", "b"], ["b", "a", "__unknown"], [1, 0, NAN]),
        (["a", "b", "c"], ["c", "b", "__unknown"], None),  # the third row might be an a
    ],
)
def test_codes_become_those_of_training(make, trained, given, codes):
    reader = FeatureReader(InputSchema.of(vectors_of(["x", "code"], trained)))
    _, column = typed_column("v", pd.Series([make([code, 5.0]) for code in range(3)]))
    conversion = reader.conversion(vectors_of(["code", "x"], given))
    if codes is None:
        with pytest.raises(InputError, match="'code' has its indexer's code for any other value"):
            conversion.read([column])
    else:
        np.testing.assert_equal(matrix(conversion.read([column])), [[5, code] for code in codes])

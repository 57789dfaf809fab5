"""Which columns become features, and which are left out as ids."""

import datetime

import pytest
from pyspark.ml.linalg import Vectors

from spark_hist_boost import InputError
from spark_hist_boost.cli.data_checks import check_types
from spark_hist_boost.cli.features import (
    Features,
    account_for_columns,
    choose_features,
    without_ids,
)
from spark_hist_boost.cli.io.table import Table
from spark_hist_boost.cli.labels import resolve_label
from spark_hist_boost.cli.preparing import prepare_data
from tests.cli.calls import options


@pytest.fixture(scope="module")
def table(spark):
    day = datetime.date(2024, 1, 1)
    rows = [(1.0, 2, str(city), True, day, [0.5], Vectors.dense(1)) for city in [*range(30), "?"]]
    names = ["a.b", "delay", "city", "flag", "day", "list", "vector"]
    return Table(spark.createDataFrame(rows, names), "parquet", type_problems={"city": "looks odd"})


def features_of(table, flags):
    chosen = options(flags)
    label = resolve_label(table, chosen.label)
    features = choose_features(table, label, chosen)
    account_for_columns(table, features)
    check_types(table, label, features, chosen)
    return features.params


def test_every_column_is_accounted_for(table, capsys):
    flags = "--label 'DELAY > `a.b`' --set categoricalFeatures=city"
    assert features_of(table, flags) == {"featuresCols": ["city", "flag", "day"]}
    printed = capsys.readouterr().out
    assert "Left out, read by the label: a.b, delay" in printed
    assert "Features, dates or times: day" in printed
    assert "Left out, holds vectors: list, vector" in printed


def test_a_lone_vector_is_the_features(table):
    flags = "--label a.b --drop city,flag,day,list --set weightCol=delay"
    assert features_of(table, flags) == {"featuresCol": "vector"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label 'delay >'", "Syntax error"),
        ("--label 1", "reads no column"),
        ("--label day", "holds dates or times"),
        ("--label delay --drop a.b,city,flag,day", "no column is left"),
        ("--label delay --set featuresCols=delay", "'delay' cannot be a feature"),
        ("--label delay", "'city' looks odd.*categoricalFeatures=city"),
        ("--label city", "pass --task classification"),
    ],
)
def test_wrong_columns(table, flags, message):
    with pytest.raises(InputError, match=message):
        features_of(table, flags)


def kept(spark, columns, flags="", copies=1):
    rows = spark.range(0, 600 * copies, 1, 1).selectExpr("id % 600 as n")
    rows = rows.selectExpr("n < 300 as y", *(f"{v} as `{k}`" for k, v in columns.items()))
    return without_ids(rows, Features(list(columns), False), "y", options(flags), True).columns


def test_row_numbers_and_unique_text_are_left_out_but_other_unique_values_are_not(spark):
    ids = {"line": "n + 1.0", "orderId": "hash(n)", "name": "md5(string(n))"}
    ids |= {"filtered": "n * 4 + n % 3", "_c0": "n * 50"}
    others = {"size": "n / 7", "income": "n * 37", "year": "n + 1400", "shop": "string(n % 300)"}
    assert kept(spark, ids | others) == list(others)


def test_a_row_number_is_known_among_duplicates(spark):
    assert kept(spark, {"line": "n", "x": "hash(n) / 7"}, copies=3) == ["x"]


def test_a_lone_counter_stays_unless_it_has_an_ids_name(spark):
    assert kept(spark, {"x": "n", "id": "n", "unit": "'cm'"}) == ["x", "unit"]


def test_an_id_stays_if_the_user_asks_for_it(spark):
    columns = {"a": "n", "b": "-n", "c": "n + 5", "x": "n % 3"}
    assert kept(spark, columns, "--keep a --set 'monotoneConstraints={b=1}'") == ["a", "b", "x"]
    with pytest.raises(InputError, match="counts the features"):
        kept(spark, {"a": "n", "x": "n % 3"}, "--set categoricalFeatures=1")


def test_amounts_with_a_stray_cell_are_refused_and_not_taken_for_unique_text(spark, tmp_path):
    lines = "".join(f"{n / 7 if n else '-'},{n % 3},{n % 2}\n" for n in range(300))
    (tmp_path / "rows.csv").write_text(f"amount,x,y\n{lines}")
    chosen = options(f"--data {tmp_path}/rows.csv --label y")
    with pytest.raises(InputError, match=r"'amount'.*'-'"), prepare_data(spark, chosen):
        pass

import datetime
import shlex

import pytest
from pyspark.ml.linalg import Vectors

from spark_hist_boost import InputError
from spark_hist_boost.cli.doubts import refuse_doubtful
from spark_hist_boost.cli.estimators import make_estimator
from spark_hist_boost.cli.features import account_for_columns, choose_features
from spark_hist_boost.cli.io.table import Kind, Table
from spark_hist_boost.cli.labels import resolve_label
from spark_hist_boost.cli.options import parse_train_options
from spark_hist_boost.cli.preparing import prepared
from spark_hist_boost.cli.tasks import infer_task_name


def options(flags, data="unused"):
    return parse_train_options(["--data", str(data), "--output", "unused", *shlex.split(flags)])


@pytest.fixture(scope="module")
def table(spark):
    day = datetime.date(2024, 1, 1)
    rows = [(1.0, 2, str(city), True, day, [0.5], Vectors.dense(1)) for city in [*range(30), "?"]]
    names = ["a.b", "delay", "city", "flag", "day", "list", "vector"]
    return Table(spark.createDataFrame(rows, names), "parquet", doubtful={"city": "looks odd"})


def features_of(table, flags):
    chosen = options(flags)
    label = resolve_label(table, chosen.label)
    features = choose_features(table, label, chosen)
    account_for_columns(table, features)
    refuse_doubtful(table, label, features, chosen)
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


def test_the_task_is_told_only_where_it_is_plain():
    for labels in ([0.5, 900.0], [0, 1, 2], [1.0, 2.0, 3.0]):
        assert infer_task_name(labels, Kind.NUMBER) == "classification"
    for labels in ([0.0, 0.5, 1.0], list(range(51))):
        assert infer_task_name(labels, Kind.NUMBER) == "regression"
    with pytest.raises(InputError, match="pass --task"):
        infer_task_name([3, 4, 5, 8], Kind.NUMBER)


@pytest.fixture(scope="module")
def data(spark, tmp_path_factory):
    path = tmp_path_factory.mktemp("preparing") / "rows"
    delay = "case id when 0 then null when 1 then double('nan') else id end as delay"
    spark.range(100).selectExpr("id as x", delay, "'n/a' as note").write.parquet(str(path))
    return path


def test_rows_without_a_label_are_skipped_and_counted(spark, data):
    with prepared(spark, options("--label 'delay > 15' --where 'x < 60'", data)) as rows:
        train, test = ({row.x for row in side.collect()} for side in (rows.train, rows.test))
    assert sorted([*train, *test]) == list(range(2, 60))
    assert rows.row_counts == {"train": len(train), "test": len(test), "skipped": 2}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label delay --where 'note > 1'", "'n/a' .* cannot be cast"),
        ("--label delay --where 'x < 2'", "no row that has a label and meets --where"),
        ("", "--label is required"),
        ("--label dealy", "Did you mean 'delay'"),
        ("--label 'dealy > 1'", "Did you mean 'delay'"),
        ("--label delay --drop noet", "Did you mean 'note'"),
        ("--label delay --task ranking", "groupCol"),
        ("--label delay --validation-column note", "booleans or 0 and 1"),
        ("--label delay --validation-column 'x < 0'", "no row to validate on"),
        ("--label delay --validation-time note", "needs dates, times or numbers"),
        ('--label "if(x < 50, note, upper(note))"', "only in letter case"),
        ("--label note", "every row has the label 'n/a'"),
        ("--label delay --task classification", "a label that no training row has"),
    ],
)
def test_unusable_rows(spark, data, flags, message):
    with pytest.raises(InputError, match=message), prepared(spark, options(flags, data)):
        pass


@pytest.mark.parametrize(
    ("flags", "is_right"),
    [
        ("--validation-column 'x % 2'", lambda marked: marked == [x for x in marked if x % 2]),
        ("--validation-time x --validation-fraction 0.3", lambda m: sorted(m) == [*range(57, 80)]),
        ("--validation-fraction 0.5", lambda marked: 30 < len(marked) < 50 and min(marked) < 20),
    ],
)
def test_validation_rows(spark, data, flags, is_right):
    with prepared(spark, options(f"--label delay {flags}", data)) as rows:
        mark = rows.column_params["validationIndicatorCol"]
        marked = [row.delay for row in rows.train.where(mark).collect()]
    assert is_right(marked)
    assert rows.row_counts["validation"] == len(marked)
    assert sum(rows.row_counts.values()) == 100


def test_ids_leaks_and_later_times_are_pointed_out(spark, tmp_path, capsys):
    columns = "id as row", "hash(id) % 2 = 0 as late", "rand(1) as noise", "hash(-id) as amount"
    more = "if(late, 30, 0) + rand(2) as delay", "date_add(date'2024-01-01', int(row / 10)) as day"
    for name, ids in {"rows": (0, 480), "later": (480, 600)}.items():
        table = spark.range(*ids).selectExpr(*columns).selectExpr("*", *more)
        table.write.orc(str(tmp_path / name))
    flags = f"--label LATE --validation-time day --test {tmp_path}/later"
    with prepared(spark, options(flags, tmp_path / "rows")) as rows:
        assert [warning.split("'")[1] for warning in rows.warnings] == ["delay", "day"]
    printed = capsys.readouterr().out
    for words in (
        "--keep row): row",
        "a leak",
        "(2024-01-01 to 2024-02-07)",
        "label True: train 0.",
    ):
        assert words in printed


def test_a_nested_column_named_as_a_feature_is_left_to_the_estimator(spark, tmp_path):
    rows = spark.range(100).selectExpr("id", "array(id > 9) as flags", "struct(id) as parts")
    rows.write.parquet(str(tmp_path / "rows"))
    flags = "--label id --set featuresCols=flags,parts"
    with (
        prepared(spark, options(flags, tmp_path / "rows")) as data,
        pytest.raises(InputError, match="'parts' has type struct"),
    ):
        make_estimator(data).fit(data.train)


def test_an_output_cannot_take_the_name_of_a_column(spark, data):
    with (
        prepared(spark, options("--label delay --set contributionCol=X", data)) as rows,
        pytest.raises(InputError, match="--set contributionCol=ANOTHER_NAME"),
    ):
        make_estimator(rows)

import pytest

from spark_hist_boost import InputError
from spark_hist_boost.cli.preparing import prepare_data
from spark_hist_boost.cli.train import make_estimator
from spark_hist_boost.spark.compat import coalesced
from tests.cli.calls import options

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(spark, tmp_path_factory):
    path = tmp_path_factory.mktemp("preparing") / "rows"
    delay = "case id when 0 then null when 1 then double('nan') else id end as delay"
    spark.range(100).selectExpr("id as x", delay, "'n/a' as note").write.parquet(str(path))
    return path


def test_rows_without_a_label_are_skipped_and_counted(spark, data):
    with prepare_data(spark, options("--label 'delay > 15' --where 'x < 60'", data)) as rows:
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
    with pytest.raises(InputError, match=message), prepare_data(spark, options(flags, data)):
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
    with prepare_data(spark, options(f"--label delay {flags}", data)) as rows:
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
    with prepare_data(spark, options(flags, tmp_path / "rows")) as rows:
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
        prepare_data(spark, options(flags, tmp_path / "rows")) as data,
        pytest.raises(InputError, match="'parts' has type struct"),
    ):
        make_estimator(data).fit(data.train)


def test_an_output_cannot_take_the_name_of_a_column(spark, data):
    with (
        prepare_data(spark, options("--label delay --set contributionCol=X", data)) as rows,
        pytest.raises(InputError, match="--set contributionCol=ANOTHER_NAME"),
    ):
        make_estimator(rows)


def test_few_rows_lie_in_few_partitions_under_spark_3(spark, monkeypatch):
    monkeypatch.setattr("spark_hist_boost.spark.compat._IS_SPARK_3", True)
    rows = spark.range(0, 100, 1, 20)
    assert coalesced(rows, 100).rdd.getNumPartitions() == 2
    assert coalesced(rows, 10**8).rdd.getNumPartitions() == 20

"""What becomes of a file's cells, from training to the predict job's output."""

import csv
import json
from datetime import UTC, date, datetime, timedelta

import pandas as pd
import pyarrow.parquet as pq
import pytest

from spark_hist_boost import InputError
from spark_hist_boost.cli import predict, train
from spark_hist_boost.cli.columns import Kind
from spark_hist_boost.cli.data_checks import check_types, keep_codes
from spark_hist_boost.cli.features import Features
from spark_hist_boost.cli.io.reading import read_table
from spark_hist_boost.cli.io.table import Layout, ReadRequest
from spark_hist_boost.cli.job import start_spark
from spark_hist_boost.cli.labels import resolve_label
from spark_hist_boost.cli.options import ReadOptions
from spark_hist_boost.cli.splitting import time_columns
from tests.cli.calls import options

pytestmark = pytest.mark.slow

DAYS = [date(2024, 1, 1) + timedelta(days) for days in range(0, 90, 3)]


def spelt(form, days=DAYS):
    return [day.strftime(form) for day in days]


@pytest.fixture(scope="module")
def read(spark, tmp_path_factory):
    start_spark("tests")  # for the jobs' settings, without which many columns swamp the planner

    def read_columns(columns, layout=None, **flags):
        path = tmp_path_factory.mktemp("cells") / "rows.csv"
        pd.DataFrame(columns).to_csv(path, index=False)
        return read_table(ReadRequest(spark, str(path), ReadOptions(**flags), layout or Layout()))

    return read_columns


def seconds(table):
    """By column. Dates count from their midnight, whatever the session's zone."""
    forms = {"date": "unix_date(`{}`) * 86400", "timestamp": "unix_seconds(`{}`)"}
    rows = table.rows.selectExpr(*(forms[kind].format(name) for name, kind in table.rows.dtypes))
    return dict(zip(table.kinds, map(list, zip(*rows.collect(), strict=True)), strict=True))


def at(hour, days=DAYS):
    return [datetime(*day.timetuple()[:3], hour, tzinfo=UTC).timestamp() for day in days]


def test_common_spellings_of_times_need_no_flag(read):
    days = ["%Y/%m/%d", "%d %b %Y", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%y"]
    evenings = ["%d/%m/%Y 18.00.00", "%m/%d/%Y 6:00 PM"]
    columns = {form: spelt(form) for form in days + evenings}
    table = read({"clock": ["18.00.00", "9:30"] * 15} | columns)
    assert time_columns(table, options("--label y")) == list(columns)
    found = seconds(table)
    assert found.pop("clock") == [18 * 3600, 9.5 * 3600] * 15
    assert found == dict.fromkeys(days, at(0)) | dict.fromkeys(evenings, at(18))


def test_the_flag_adds_a_spelling_and_leaves_other_columns_their_own(read):
    columns = {"compact": spelt("%Y%m%d"), "other": spelt("%d/%m/%Y")}
    assert seconds(read(columns, date_format="yyyyMMdd")) == {"compact": at(0), "other": at(0)}


@pytest.fixture(scope="module")
def untidy(read):
    rooms = [str(1 + row % 3) for row in range(30)]
    return read(
        {
            "rooms": [*rooms[1:], "-"],
            "priced": [*rooms[1:], "$5"],
            "sparse": [*rooms[:6], *["not known"] * 24],
            "weight": [f"{row} kg" for row in range(30)],
            "ratio": [*map(str, range(24)), *["#DIV/0!"] * 6],
            "children": ["0", "1", "3+"] * 10,
            "term": ["36 months", "60 months"] * 15,
            "impossible": [*spelt("%Y-%m-%d")[3:], "2024-02-30", "2024-31-01", "2024-02-30"],
            "undated": [*spelt("%Y-%m-%d")[:9], *["never"] * 21],
            "season": ["2018-19", "2019-20"] * 15,
            "either": spelt("%d/%m/%Y", [date(2024, 2, 1 + row % 12) for row in range(30)]),
            "year first": spelt("%y/%m/%d"),
            "region": ["NA", "EU", "AS"] * 10,
            "colour": ["red", "green", "NA"] * 10,
            "answer": ["YES", "NO", "NA"] * 10,
            "code": ["007", "07", "7"] * 10,
            "version": ["1.1", "1.10", "NA"] * 10,
            "floor": ["1", "1.0", "2"] * 10,
        }
    )


@pytest.mark.parametrize(
    ("feature", "flags", "message"),
    [
        ("rooms", "--label floor", "'rooms' looks like numbers.*'-' .*1 of 30.*--missing"),
        ("priced", "--label floor", r"'\$5'"),
        ("sparse", "--label floor", "'not known' .*24 of 30"),
        ("ratio", "--label floor", "'#DIV/0!' .*6 of 30"),
        ("weight", "--label floor", "without units"),
        ("impossible", "--label floor", "'impossible' looks like dates.*'2024-02-30' .*3 of 30"),
        ("undated", "--label floor", "'undated' looks like dates.*'never' .*21 of 30"),
        ("either", "--label floor", "--date-format d/M/yyyy or M/d/yyyy"),
        ("year first", "--label floor", "--date-format d/M/yyyy or yyyy/M/d"),
        ("term", "--label floor --where \"either > '2024'\"", "'either' looks like dates"),
        ("term", "--label colour", "'colour' has the cell 'NA' in 10 rows.*--missing"),
    ],
)
def test_a_type_problem_is_refused_where_it_is_used(untidy, feature, flags, message):
    chosen = options(flags)
    with pytest.raises(InputError, match=message):
        check_types(untidy, resolve_label(untidy, chosen.label), Features([feature], False), chosen)


def test_na_is_a_value_among_abbreviations(untidy):
    rows = untidy.rows.select("region", "colour", "answer").distinct().collect()
    assert set(map(tuple, rows)) == {
        ("NA", "red", "YES"),
        ("EU", "green", "NO"),
        ("AS", None, None),
    }
    for label in ("region", "answer"):
        features = Features(["term", "colour", "season", "children"], False)
        check_types(untidy, resolve_label(untidy, label), features, options(f"--label {label}"))


def test_codes_stay_distinct_as_categories_and_as_classes(untidy):
    chosen = options("--label code --task classification --set categoricalFeatures=0,floor")
    label, features = resolve_label(untidy, "code"), Features(["version", "floor"], False)
    rows = keep_codes(untidy, label, features, chosen).rows.select("code", "version", "floor")
    assert set(map(tuple, rows.collect())) == {("007", "1.1", 1), ("07", "1.10", 1), ("7", None, 2)}


def test_later_files_are_read_as_training_was(read):
    layout = Layout({"day": Kind.TIME}, readings={"day": "d/M/yyyy"})
    for flags, day in [({}, date(2024, 2, 1)), ({"date_format": "M/d/yyyy"}, date(2024, 1, 2))]:
        assert read({"day": ["01/02/2024"]}, layout, **flags).rows.head().day == day
    with pytest.raises(InputError, match=r"'day' .* in training.*'02/27/2024' .*1 of 2"):
        read({"day": ["01/02/2024", "02/27/2024"]}, layout)


def test_a_layout_of_format_1_keeps_its_pattern_and_its_missing_cells(read):
    kinds, spelling = {"day": "TIME", "region": "TEXT"}, {"date_format": "d.M.yy"}
    saved = {"kinds": kinds, "spelling": spelling, "formatVersion": 1}
    layout = Layout.from_json(json.dumps(saved).encode())
    table = read({"day": ["1.2.99", "0000-00-00"], "region": ["NA", "EU"]}, layout, **spelling)
    assert list(map(tuple, table.rows.collect())) == [(date(2099, 2, 1), None), (None, "EU")]


def test_scoring_reads_as_training_did_and_keeps_the_cells(spark, tmp_path, capsys):
    days, codes, regions = (
        DAYS * 18,
        ["007", "07", "7"] * 180,
        (["NA"] * 3 + [""] * 3 + ["EU"] * 3) * 60,
    )
    rows = pd.DataFrame({"day": spelt("%d/%m/%Y", days), "code": codes, "region": regions})
    is_late = pd.Series(days) > date(2024, 1, 20)
    rows["y"] = 100 * is_late + 10 * rows.code.str.len() + 5 * (rows.region == "NA")
    rows.assign(size=1.5).to_csv(tmp_path / "train.csv", index=False)
    flags = f"--data {tmp_path}/train.csv --test {tmp_path}/train.csv --output {tmp_path}/out"
    params = "categoricalFeatures=code maxIter=5 stepSize=1 minInstancesPerCategory=1"
    flags += "".join(f" --set {param}" for param in params.split())
    assert train.main([*flags.split(), "--label", "y", "--task", "regression"]) == 0

    header = ["day", "code", "region", "size", "count", "due", "id", "price"]
    cells = [
        ["01/02/2024", "007", "NA", "NA", "1", "2024-02-30", "0012", "1.50"],
        ["02/01/2024", "7", "", "1.50", "2", "NA", "13", "-2e-1"],
        ["2024-02-30", "7", "", "1.50", "3", "NA", "14", "1"],
    ]
    pd.DataFrame(cells, columns=header).to_csv(tmp_path / "new.csv", index=False)
    flags = f"--model {tmp_path}/out/model --output {tmp_path}/{{}} --data {tmp_path}/{{}}"
    assert predict.main(flags.format("a.csv", "new.csv").split()) == 0
    with open(tmp_path / "a.csv") as file:
        found = list(csv.DictReader(file))
    scores = [float(row.pop("prediction")) for row in found]
    assert scores[:2] == pytest.approx([135, 10], abs=1.5)
    assert "'day' has the cell '2024-02-30' (1 of 3 cells" in capsys.readouterr().out
    assert found == [dict(zip(header, row, strict=True)) for row in cells]

    assert predict.main(flags.format("c", "new.csv").split()) == 0
    assert list(pq.read_table(tmp_path / "c").select(header).to_pylist()[0].values()) == (
        ["01/02/2024", "007", "NA", "NA", 1, "2024-02-30", "0012", 1.5]
    )

import gzip
import math

import pytest

from spark_hist_boost import InputError
from spark_hist_boost.cli.columns import Kind
from spark_hist_boost.cli.io.reading import read_table
from spark_hist_boost.cli.io.table import Layout, ReadRequest
from spark_hist_boost.cli.options import ReadOptions

pytestmark = pytest.mark.slow


@pytest.fixture
def read(spark, tmp_path):
    def read_content(content, layout=None, name="data", label=None, **flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(
            ReadRequest(
                spark, str(tmp_path / name), ReadOptions(**flags), layout or Layout(), label
            )
        )

    return read_content


def values(table):
    return [tuple(row) for row in table.rows.collect()]


@pytest.mark.parametrize("line_break", ["", "\n"])
def test_csv_from_windows(read, line_break):
    text = f'\ufeffa.b,note\r\n1,"x, ""y""{line_break}\\"\r\nNA,""\r\n\r\n 3 ,NA\r\n,z\r\n'
    table = read(gzip.compress(text.encode()), name="data.gz")
    assert table.rows.columns == ["a.b", "note"]
    assert values(table) == [(1, f'x, "y"{line_break}\\'), (None, None), (3, None), (None, "z")]


def test_csv_types(read):
    table = read(
        ",real,seat,flag,day,none,marked,comma\n"
        '1,-inf,12F,TRUE,2024-01-31,,7,"1,5"\n'
        "2,nan,3D,false,2024-02-01T10:00:00Z,NA,-,2\n"
    )
    assert [kind.name for kind in table.kinds.values()] == (
        ["NUMBER", "NUMBER", "TEXT", "BOOLEAN", "TIME", "EMPTY", "TEXT", "NUMBER"]
    )
    first, second = values(table)
    assert first[:4] == (1, -math.inf, "12F", True)
    assert math.isnan(second[1])
    assert (first[-1], list(table.type_problems)) == (1.5, ["marked"])


def test_rare_text_among_numbers_is_a_type_problem(read):
    table = read("rare,codes\n" + "1.5,1\n2.5,A2\n" * 15 + "#DIV/0!,3\n")
    assert list(table.type_problems) == ["rare"]
    assert "'#DIV/0!'" in table.type_problems["rare"]


def test_csv_is_read_with_the_types_of_training(read):
    layout = Layout({"zip": Kind.TEXT, "age": Kind.NUMBER, "flag": Kind.NUMBER})
    table = read("id,flag,AGE,zip,count,land\n007,true,,10,4,NA\n", layout)
    assert values(table)[0][1:5] == (1.0, None, "10", 4)
    assert tuple(table.cells.head()) == ("007", "true", None, "10", "4", "NA")
    assert table.kinds["age"] is Kind.NUMBER
    with pytest.raises(InputError, match=r"'age' .* numbers in training, but has the cell 'old'"):
        read("flag,age,zip\n1,old,10\n", layout)
    with pytest.raises(InputError, match=r"lacks .*'age'\. Did you mean 'ages'"):
        read("flag,ages,zip\n1,3,10\n", layout)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3\n4,5\n6,7\n", "has 2 columns.*'3'"),
        ("a,b\n1,2\n3,4,5\n6,7\n6,7\n", "has 2 columns.*'3,4,5'"),
        ("a:b\n1:2\n", "single column.*--separator"),
        ('a,b\n1,"x\n2,y\n', "never closed"),
        ("a,b,A\n1,2,3\n", "'a' more than once"),
        ("a,b\n1,2\n".encode("utf-16-le"), "pass --encoding"),
        ("a,b\n1,Zürich\n".encode("cp1252"), "UTF-8, as in '1,Z"),
        (("a,b\n" + "1,Bern\n" * 200_000 + "1,Zürich\n").encode("cp1252"), "UTF-8, as in '1,Z"),
        ("\n", "is empty"),
        ("PAR1 and nothing more", "as parquet"),
        ("PK\x03\x04", "save it as CSV"),
        ('{"a": 1}\n{"a": \n', "as json"),
        ('// a note\n{"a": 1, "b": 2}\n', "as json"),
        ("1 3:1 2:1:5\n", "a line is not .*'1 3:1 2:1:5'"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_malformed_files_are_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_unreadable_paths_are_refused(spark, read, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_table(ReadRequest(spark, str(tmp_path / "absent.csv")))
    with pytest.raises(InputError, match=r"cannot read .*cut\.gz"):
        read(gzip.compress(b"a,b\n" + b"1,2\n" * 99)[:-12], name="cut.gz")


def test_files_of_a_folder_must_have_one_header(spark, tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n")
    (tmp_path / "2.csv").write_text("b,a\n2,1\n")
    with pytest.raises(InputError, match="header"):
        read_table(ReadRequest(spark, str(tmp_path)))


@pytest.mark.parametrize(("width", "first"), [(2, [5, 0]), (3, [5, 0, 7]), (4, [5, 0, 7, 0])])
def test_libsvm_takes_the_width_of_training(read, width, first):
    table = read("# note\n+1 1:5 3:7 \n-1\n", Layout({"features": Kind.VECTOR}, width))
    found = [(label, list(vector.toArray())) for label, vector in values(table)]
    assert found == [(1, first), (-1, [0] * width)]


def test_folder_names_are_columns(spark, tmp_path):
    (tmp_path / "year=2024").mkdir()
    (tmp_path / "year=2024" / "part.csv").write_text("a,b\n1,x\n")
    assert read_table(ReadRequest(spark, str(tmp_path))).rows.head().asDict() == (
        {"a": 1, "b": "x", "year": 2024}
    )


CLEAN = "y,size,city\n1,1234.5,Bern\n0,,St. Gallen\n1,-2.25,\n"
CLEAN_ROWS = [(1, 1234.5, "Bern"), (0, None, "St. Gallen"), (1, -2.25, None)]
ALIGNED = '  y    size  city \n  1  1234.5  Bern \n\n  0      NA\t"St. Gallen"\n  1   -2.25  NA\n'
RECORDS = (
    '[{"y": 1, "size": 1234.5, "city": "Bern"},\n{"y": 0, "city": "St. Gallen"},'
    '\n{"y": 1, "size": -2.25}]'
)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("y;size;city\r1;1.234,5;Bern\r0;;St. Gallen\r1;-2,25;\r", {}),
        ("sep=;\ny;size;city\n1;1 234,5;Bern\n0;n/a;St. Gallen\n1;\u22122,25;?\n", {}),
        ("Sales, 2024\n\n" + CLEAN.replace(",", "\t"), {}),
        (
            "Sales,,\n,,\n"
            + CLEAN.upper().replace("BERN", "Bern").replace("T. GALLEN", "t. Gallen")
            + ",,\n  \n",
            {},
        ),
        ('y , size, city\n1, "1,234.5", Bern\n0, ?, "St. Gallen "\n1, -2.25, NULL', {}),
        (CLEAN.replace("Bern\n", "Bern\ny,size,city\n"), {}),
        ("a,b,y\n" + CLEAN, {"skip_lines": 1}),
        (CLEAN.replace(",,", ",-999,"), {"missing": ["-999"]}),
        (CLEAN.encode("utf-16"), {}),
        (CLEAN.encode("utf-32"), {}),
        (("\ufeff" + CLEAN.replace(",", "\t").replace("\n", "\r\n")).encode("utf-16-be"), {}),
        (CLEAN.encode("utf-16-le"), {"encoding": "utf-16le"}),
        (ALIGNED, {}),
        (ALIGNED.encode("utf-16"), {}),
        ('y size city\n1 1234.5 Bern\n0  "St. Gallen"\n1 -2.25 \n', {}),
        (RECORDS.encode("utf-16"), {}),
        (RECORDS.strip("[]").replace(",\n", "\r\n").encode("utf-16"), {}),
        ('y size city\n1 1234.5 Bern\n0 NA "St. Gallen"\n1 -2.25 NA\n', {"separator": " "}),
        (RECORDS, {}),
    ],
    ids=range(19),
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, content, flags):
    rows = read(content, label="y > 0", **flags).rows.select("y", "size", "city")
    assert list(map(tuple, rows.collect())) == CLEAN_ROWS


def test_digits_are_grouped_in_one_way(read):
    table = read("a;b;c\n25 000,125;1,234,567;1'234.5\n")
    assert values(table) == [(25000.125, 1234567, 1234.5)]


def test_aligned_numbers_outweigh_a_tab_or_a_title(read):
    cars = '18.0   8   307.0\t"buick skylark"\n15.0   6    97.5\t"ford torino"\n'
    expected = [(18, 8, 307, "buick skylark"), (15, 6, 97.5, "ford torino")]
    assert values(read(cars, label="_c0")) == expected
    assert values(read(f"Cars by mpg\nmpg  cyl  size\tname\n{cars}", label="mpg")) == expected


def test_without_a_header_columns_go_by_position(read):
    rows = CLEAN.partition("\n")[2]
    table = read(f"|a note\n{rows}", label="_c0")
    assert (table.rows.columns, values(table)) == (["_c0", "_c1", "_c2"], CLEAN_ROWS)
    kinds = {"_c1": Kind.NUMBER, "_c2": Kind.TEXT}
    layout = Layout(kinds, positions=table.rows.columns, labels=["_c0"])
    assert read("2.5,Bern\n", layout).rows.head().asDict() == {"_c1": 2.5, "_c2": "Bern"}
    with pytest.raises(InputError, match="4 columns and no header"):
        read("7,1,2.5,Bern\n", layout)


def test_what_is_ambiguous_names_the_flag_that_settles_it(read):
    content = "size;day\n1,234;01.02.2024\n"
    problems = read(content).type_problems
    assert "--decimal" in problems["size"]
    assert "--date-format" in problems["day"]
    for mark, size in {",": 1.234, ".": 1234}.items():
        rows = read(content, decimal=mark, date_format="d.M.yyyy").rows
        assert tuple(rows.selectExpr("size", "string(date(day))").head()) == (size, "2024-02-01")


def test_libsvm_as_people_write_it(read):
    table = read("# note\n1\tqid:7\t2:7\t0:5 # first\r\n\n0 qid:8\n")
    assert [(a, list(b.toArray()), c) for a, b, c in values(table)] == [
        (1, [5, 0, 7], 7),
        (0, [0] * 3, 8),
    ]
    from_0, from_1 = (Layout({"features": Kind.VECTOR}, 2, first) for first in (0, 1))
    assert list(values(read("1 1:5\n", from_0))[0][1].toArray()) == [0, 5]
    with pytest.raises(InputError, match="--first-index 0"):
        read("1 0:5\n", from_1)


def test_libsvm_in_utf_16(read):
    found = values(read("1 1:5\r\n0 2:7\r\n".encode("utf-16")))
    assert [(label, list(vector)) for label, vector in found] == [(1, [5, 0]), (0, [0, 7])]


def test_quotes_escaped_as_spark_writes_them(read):
    assert values(read('a,b\n1,"say \\"hi\\", twice"\n')) == [(1, 'say "hi", twice')]


def test_a_lone_column_is_not_cut_at_its_spaces(read):
    table = read("city\nSt. Gallen\nNew York\n", Layout({"city": Kind.TEXT}))
    assert values(table) == [("St. Gallen",), ("New York",)]


def test_queries_come_from_the_file_beside_the_data(read, tmp_path):
    (tmp_path / "data.query").write_text("1\n2\n")
    assert [row[2] for row in values(read("1 1:1\n# note\n0 1:2\n2 1:3\n"))] == [0, 1, 1]
    with pytest.raises(InputError, match="add up to 1 rows"):
        read("1 1:1\n")


def test_a_table_of_the_catalog(spark):
    spark.range(2).createOrReplaceTempView("two")
    assert values(read_table(ReadRequest(spark, "two", ReadOptions(format="table")))) == [
        (0,),
        (1,),
    ]

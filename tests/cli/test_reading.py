import gzip
import math

import pytest

from spark_hist_boost import InputError
from spark_hist_boost.cli.reading import read_table
from spark_hist_boost.cli.table import Kind, Layout


@pytest.fixture
def read(spark, tmp_path):
    def read_content(content, layout=None, name="data"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(spark, str(tmp_path / name), None, layout)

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
        "2,nan,3D,false,2024-02-01T10:00:00Z,NA,?,2\n"
    )
    assert [kind.name for kind in table.kinds.values()] == (
        ["NUMBER", "NUMBER", "TEXT", "BOOLEAN", "TIME", "EMPTY", "TEXT", "TEXT"]
    )
    first, second = values(table)
    assert first[:4] == (1, -math.inf, "12F", True)
    assert math.isnan(second[1])
    assert table.doubtful == {"marked": "?", "comma": "1,5"}


def test_rare_text_among_numbers_is_doubtful(read):
    table = read("rare,codes\n" + "1.5,1\n2.5,A2\n" * 15 + "#DIV/0!,3\n")
    assert table.doubtful == {"rare": "#DIV/0!"}


def test_csv_is_read_with_the_types_of_training(read):
    layout = Layout({"zip": Kind.TEXT, "age": Kind.NUMBER, "flag": Kind.NUMBER})
    table = read("id,flag,age,zip,count\n007,true,,10,4\n", layout)
    assert values(table) == [("007", 1.0, None, "10", 4)]
    assert table.kinds["age"] is Kind.NUMBER
    with pytest.raises(InputError, match=r"'age' .* numbers in training, but has the cell 'old'"):
        read("flag,age,zip\n1,old,10\n", layout)
    with pytest.raises(InputError, match=r"lacks .*'age'\. Did you mean 'Age'"):
        read("flag,Age,zip\n1,3,10\n", layout)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3\n", "names 2 columns.*'3'"),
        ("a,b\n1,2\n3,4,5\n", "names 2 columns.*'3,4,5'"),
        ("a;b\n1,5;2\n", "semicolons"),
        ("a\tb\n1\t2\n", "tabs"),
        ('a,b\n1,"x\n2,y\n', "never closed"),
        ("a,b,A\n1,2,3\n", "'a' more than once"),
        ("a,b\n1,2\n".encode("utf-16"), "UTF-8"),
        ("a,b\n1,Zürich\n".encode("cp1252"), "UTF-8, as in the line '1,Z"),
        ("\n", "is empty"),
        ("PAR1 and nothing more", "as parquet"),
        ("1 0:1 2:1\n", "indices from 1: '1 0:1 2:1'"),
        ("1 3:1 2:1\n", "ascending"),
    ],
)
def test_malformed_files_are_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_unreadable_paths_are_refused(spark, read, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_table(spark, str(tmp_path / "absent.csv"), None)
    with pytest.raises(InputError, match=r"cannot read .*cut\.gz"):
        read(gzip.compress(b"a,b\n" + b"1,2\n" * 99)[:-12], name="cut.gz")


def test_files_of_a_folder_must_have_one_header(spark, tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n")
    (tmp_path / "2.csv").write_text("b,a\n2,1\n")
    with pytest.raises(InputError, match="header"):
        read_table(spark, str(tmp_path), None)


@pytest.mark.parametrize(("width", "first"), [(2, [5, 0]), (3, [5, 0, 7]), (4, [5, 0, 7, 0])])
def test_libsvm_takes_the_width_of_training(read, width, first):
    table = read("# note\n+1 1:5 3:7 \n-1\n", Layout({"features": Kind.VECTOR}, width))
    found = [(label, list(vector.toArray())) for label, vector in values(table)]
    assert found == [(1, first), (-1, [0] * width)]


def test_folder_names_are_columns(spark, tmp_path):
    (tmp_path / "year=2024").mkdir()
    (tmp_path / "year=2024" / "part.csv").write_text("a,b\n1,x\n")
    assert read_table(spark, str(tmp_path), None).rows.head().asDict() == (
        {"a": 1, "b": "x", "year": 2024}
    )

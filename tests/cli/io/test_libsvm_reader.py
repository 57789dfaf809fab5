import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_hist_boost import InputError
from spark_hist_boost.cli.io.libsvm_reader import LARGEST_INDEX, parse_lines

NUMBERS = st.floats(allow_nan=False)
ROWS = st.lists(st.tuples(NUMBERS, st.dictionaries(st.integers(0, LARGEST_INDEX), NUMBERS)))


def written(rows, gap=" "):
    return [gap.join([f"{y:+}", *(f"{i}:{v}" for i, v in row.items())]) for y, row in rows]


def parsed(lines):
    labels, vectors, _ = parse_lines(pa.array(lines, pa.string()), 0, LARGEST_INDEX + 1)
    entries = [list(zip(row["indices"], row["values"], strict=True)) for row in vectors.tolist()]
    return list(zip(labels, entries, strict=True))


def naive(lines):
    words = [line.partition("#")[0].split() for line in lines]
    return [
        (float(y), sorted((int(e.split(":")[0]), float(e.split(":")[1])) for e in entries))
        for y, *entries in filter(None, words)
    ]


@given(ROWS, st.sampled_from([" ", "\t", "  "]))
def test_rows_come_back_in_order_of_index(rows, gap):
    assert parsed(written(rows, gap)) == [(y, sorted(row.items())) for y, row in rows]


@settings(max_examples=300)
@given(ROWS.filter(len), st.integers(0, 200), st.text(" :#.-e019x\0é", max_size=2), st.booleans())
def test_a_damaged_line_is_refused_or_read_as_written(rows, place, noise, replaces):
    first, *others = written(rows)
    place %= len(first)
    lines = [first[:place] + noise + first[place + replaces :], *others]
    try:
        found = parsed(lines)
    except InputError:
        return
    assert found == naive(lines)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 2:1 2:3", "twice"),
        ("1 4000000000:1", "above"),
        ("1,2 1:1", "is not"),
        ("1 -1:1", "is not"),
    ],
)
def test_refusals_show_the_line(line, message):
    with pytest.raises(InputError, match=f"{message}.*'{line}'"):
        parsed(["0 1:1", line])

"""How a CSV file is laid out, as far as its first lines tell."""

import csv
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

import duckdb

from spark_hist_boost.cli.files.table import Request
from spark_hist_boost.errors import InputError

BLANKS = " \t\r\n\u00a0\ufeff"
_SAMPLE_LINES = 2000
_MOST_LINES_ABOVE = 50
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_WORDS = re.compile(r"'[^']*'|`([^`]+)`|(\w+)")

Row = list[str]


@dataclass(frozen=True)
class Dialect:
    separator: str
    escape: str  # before a quote within quotes
    above: list[Row]  # titles and notes
    header: Row | None
    width: int

    @property
    def names(self) -> list[str]:
        """An unnamed column, such as pandas' index, goes by its position."""
        given = self.header or [""] * self.width
        return [name or f"_c{place}" for place, name in enumerate(given)]

    def describe(self) -> list[str]:
        return [
            f"separated by {_SEPARATORS.get(self.separator, repr(self.separator))}",
            "with a header" if self.header else f"with no header (_c0 to _c{self.width - 1})",
            *(f"skipping {self.separator.join(filter(None, row))[:40]!r}" for row in self.above),
        ]


def find_dialect(request: Request, head: bytes) -> Dialect:
    spelling = request.spelling
    text = head.decode(spelling.encoding or "utf-8", "replace").lstrip("\ufeff")
    if not spelling.encoding and ("\ufffd" in text or "\0" in text):
        raise not_utf8(request.path, re.findall(".{0,40}[\ufffd\0].{0,40}", text)[0])
    lines = [f"{line}\n" for line in re.split("\r\n?|\n", text)[:_SAMPLE_LINES]]
    skipped = spelling.skip_lines or 0
    separator, escape = _sniff(lines[skipped:], spelling.delimiter)
    above, rows = (_rows(part, separator, escape) for part in (lines[:skipped], lines[skipped:]))
    if not rows:
        raise InputError(f"{request.path} has no rows")
    width = Counter(map(len, rows[len(rows) // 2 :])).most_common(1)[0][0]
    first, is_header = _first_row(rows, width, request)
    header = _checked(rows[first], request.path) if is_header else None
    return Dialect(separator, escape, above + rows[:first], header, len(header or rows[first]))


def not_utf8(path: str, example: str) -> InputError:
    return InputError(
        f"{path} is not text in UTF-8, as in {example[:80]!r}: pass --encoding, such as "
        "--encoding cp1252 or --encoding utf-16"
    )


def _sniff(lines: list[str], separator: str | None) -> tuple[str, str]:
    lines = [line for line in lines if line.strip()]
    sample = "".join(lines[min(len(lines) // 2, _MOST_LINES_ABOVE) :])
    if sample.count('"') % 2 or separator:  # cut within quotes, or nothing for titles to confuse
        sample = "".join(lines)
    if (sample.count('"') - sample.count('\\"')) % 2:  # an open quote would hide the separators
        sample = "".join(sample.rsplit('"', 1))
    if any(all(rival in line for line in sample.splitlines()) for rival in ";\t|"):
        sample = re.sub(r"(?<=\d),(?=\d)", ".", sample)  # or decimal commas would win
    fixed = f", delim = '{separator.replace(chr(39), chr(39) * 2)}'" if separator else ""
    query = f"""select Delimiter, Escape
        from sniff_csv(?, quote = '"', all_varchar = true, ignore_errors = true{fixed})"""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file, duckdb.connect() as database:
        file.write(sample)
        file.flush()
        try:
            found, escape = database.execute(query, [file.name]).fetchall()[0]
        except duckdb.Error:  # reading then finds the line at fault
            found, escape = ",", ""
    return separator or found, "\\" if escape == "\\" else '"'


def _rows(lines: list[str], separator: str, escape: str) -> list[Row]:
    escaping = None if escape == '"' else escape
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))
    parsed = csv.reader(lines, delimiter=separator, escapechar=escaping, skipinitialspace=True)
    return [row for row in ([cell.strip(BLANKS) for cell in own] for own in parsed) if any(row)]


def _first_row(rows: list[Row], width: int, request: Request) -> tuple[int, bool]:
    """Where the table starts, and whether with a header."""
    words, layout = _mentioned(request), request.layout
    has_header = request.spelling.header
    if has_header is None and (layout.positions if layout else _by_position(words)):
        has_header = False
    if request.spelling.skip_lines is not None:
        rows = rows[:1]
    hits = [_names_among(row, words, width) for row in rows[:_MOST_LINES_ABOVE]]
    if has_header is not False and any(hits):
        return hits.index(max(hits)), True
    titles = len(list(takewhile(lambda row: _is_title(row, width), rows[:-1])))
    return titles, _looks_like_names(rows[titles]) if has_header is None else has_header


def _mentioned(request: Request) -> set[str]:
    if request.layout:
        return {name.lower() for name in request.layout.kinds}
    label = (request.label or "").lower()
    return {label, *(quoted or word for quoted, word in _WORDS.findall(label))} - {""}


def _by_position(words: set[str]) -> bool:
    return any(re.fullmatch(r"_c\d+", word) for word in words)


def _names_among(row: Row, words: set[str], width: int) -> int:
    return 0 if _is_title(row, width) else len(words.intersection(map(str.lower, row)))


def _is_title(row: Row, width: int) -> bool:
    """Spreadsheets pad a title with empty cells."""
    has_one_cell = sum(map(bool, row)) == 1
    return (has_one_cell and (len(row) != width or width > 2)) or row[0] == "sep="


def _looks_like_names(row: Row) -> bool:
    numbers = [cell for cell in row if re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", cell, re.I)]
    return not numbers or numbers == [str(place) for place in range(1, len(numbers) + 1)]


def _checked(header: Row, path: str) -> Row:
    counts = Counter(name.lower() for name in header if name)
    if repeated := [name for name in header if counts[name.lower()] > 1]:
        raise InputError(
            f"the header of {path} has {repeated[0]!r} more than once. Rename one; or, if the "
            "file has no header, pass --no-header"
        )
    return header

"""The flags that say how a file is written. What they leave open is told from its content."""

import codecs
from dataclasses import dataclass, replace
from typing import Self

from spark_hist_boost.cli.flags import flag
from spark_hist_boost.errors import InputError

FORMATS = ("csv", "libsvm", "parquet", "orc", "json", "table")
MISSING_TOKENS = ["NA", "N/A", "#N/A", "?", "NULL", "\\N"]
# The others would misread a file that someone else saved, where they can be told afresh.
INHERITED = ("missing", "date_format")


@dataclass(frozen=True, kw_only=True)
class Spelling:
    format: str | None = flag(str, "default: told from the first bytes", choices=FORMATS)
    separator: str | None = flag(str, "between CSV cells: a character, or tab", metavar="CHAR")
    decimal: str | None = flag(str, "the decimal mark", choices=(".", ","), metavar="CHAR")
    header: bool | None = flag(bool, "whether a line names the columns")
    skip_lines: int | None = flag(int, "lines above the header or the rows", metavar="N")
    encoding: str | None = flag(str, "such as cp1252; default: UTF-8 or UTF-16", metavar="NAME")
    missing: list[str] | None = flag(
        list, f"cells that count as empty; default: {','.join(MISSING_TOKENS)}", metavar="TEXT,..."
    )
    date_format: str | None = flag(str, "Spark's pattern, such as d.M.yyyy", metavar="PATTERN")
    first_index: int | None = flag(int, "of libsvm's features", choices=(0, 1))

    def __post_init__(self) -> None:
        if self.skip_lines is not None and self.skip_lines < 0:
            raise InputError("--skip-lines cannot be negative")
        if self.delimiter and (len(self.delimiter) > 1 or self.delimiter in '"\r\n'):
            raise InputError(f"--separator must be one character, or tab, not {self.separator!r}")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding!r} is unknown") from None

    @property
    def delimiter(self) -> str | None:
        return "\t" if self.separator in ("tab", "\\t") else self.separator

    @property
    def is_wide(self) -> bool:
        """Spark cannot split a file whose line break is more than a byte."""
        return len("\n".encode(self.encoding or "utf-8")) > 1

    def inheriting(self, trained: dict) -> Self:
        return replace(self, **{k: v for k, v in trained.items() if getattr(self, k) is None})

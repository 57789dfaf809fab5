"""The parts of the page: elements, tables and figures, and how numbers are written.

Every plain `str` is escaped when it becomes a child or an attribute of an element. Only `Html` is
taken as it is, and only this module makes it, so a name from the data stays text wherever it goes.
"""

import math
import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

UNDEFINED = "\N{EN DASH}"
_MINUS = "\N{MINUS SIGN}"
_VOID = {"meta"}
_LONG_WORD = 20  # A word with more letters may not fit a table's column on a phone.
# Control characters, and those that turn the direction of all the text after them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_UP_TO_A_SEPARATOR = re.compile(r"[^_./\\=,:-]*[_./\\=,:-]+|.+")


class Html(str):
    """Markup, which is not escaped again."""


Content = str | Iterable["Content"] | None


def tag(name: str, /, *children: Content, **attributes: object) -> Html:
    """Return an element. In an attribute's name, `_` stands for `-`, and is dropped at the end."""
    opening = name + "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{opening}>" if name in _VOID else f"<{opening}>{joined(children)}</{name}>")


def joined(content: Content) -> Html:
    """Return the markup of nested parts, without those that are None."""
    if isinstance(content, str):
        return content if isinstance(content, Html) else _text(content)
    return Html("".join(map(joined, content or ())))


def plain(text: str) -> Html:
    """Return text whose words are never cut off or wrapped."""
    return Html(_escaped(text))


def name(text: object) -> Html:
    """Set a name from the data apart from the sentence around it."""
    return tag("bdi", str(text) if str(text).strip() else f'"{text}"')


def section(title: Content, *content: Content) -> Html | None:
    """Return a section, unless it would be empty."""
    body = joined(content)
    return tag("section", tag("h2", title), body) if body else None


def figure(title: Content, note: Content, body: Content, *, wide: bool = False) -> Html:
    """Return a chart or a table under its caption. Two share a line, unless one is `wide`."""
    caption = tag("figcaption", tag("h3", title), tag("p", note))
    return tag("figure", caption, tag("div", body), class_="wide" if wide else None)


def grid(*figures: Content, style: str = "pairs") -> Html | None:
    body = joined(figures)
    return tag("div", body, class_=style) if body else None


def folded(summary: Content, *content: Content, is_open: bool = False) -> Html:
    return tag("details", tag("summary", summary), *content, open="" if is_open else None)


def table(heads: Sequence[Content], rows: Iterable[Sequence[Content]], style: str = "") -> Html:
    """Return a table whose first column names the rows. The style "words" aligns all left."""
    head = tag("thead", tag("tr", (tag("th", one, scope="col") for one in heads)))
    lines = (
        tag("tr", tag("th", first, scope="row"), (tag("td", cell) for cell in cells))
        for first, *cells in rows
    )
    return tag("table", head if heads else None, tag("tbody", lines), class_=style or None)


def with_note(content: Content, note: Content) -> Html:
    """Return a cell's content, with smaller words beneath it."""
    return joined([content, tag("small", note)])


def listed(items: Sequence[Content], most: int = 3) -> Html:
    """Return "a, b and c". Items beyond the `most` are only counted."""
    if len(items) > most + 1:
        items = [*items[:most], f"{len(items) - most:,} more"]
    marks = [*[", "] * (len(items) - 2), " and "][: len(items) - 1]
    return joined(zip(items, [*marks, ""], strict=False))


def number(value: Any) -> str:
    """Write a measurement with three significant digits."""
    if not math.isfinite(value):
        return UNDEFINED
    if value == 0:
        return "0"
    mantissa, _, exponent = f"{value:.2e}".partition("e")
    power = int(exponent)
    if -5 < power < 9:
        return f"{float(f'{value:.2e}'):,.{max(2 - power, 0)}f}".replace("-", _MINUS)
    return f"{mantissa}e{power}".replace("-", _MINUS)


def percent(share: Any) -> str:
    return f"{number(100 * share)}%" if math.isfinite(share) else UNDEFINED


def exact(value: Any) -> str:
    """Write a value of the data, or a param's, with no more digits than it needs."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, list | tuple):
        return ", ".join(f"({exact(x)})" if isinstance(x, list) else exact(x) for x in value)
    if isinstance(value, dict):
        return ", ".join(f"{exact(key)}: {exact(x)}" for key, x in value.items())
    return getattr(value, "__name__", None) or str(value)


def counted(count: float, noun: str, plural: str = "") -> str:
    return f"{count:,.0f} {noun if count == 1 else plural or noun + 's'}"


def _text(text: str) -> Html:
    return Html("".join(map(_word, re.split(r"(\s+)", text))))


def _word(word: str) -> str:
    """Let a long word wrap after its separators. A part that is still too long may be cut off."""
    if re.fullmatch(r"--[\w-]{1,18}\W?", word):  # Browsers would break a flag at its hyphens.
        return f'<span class="flag">{_escaped(word)}</span>'
    if len(word) <= _LONG_WORD or word.isspace():
        return _escaped(word)
    return "<wbr>".join(
        f'<span class="long" title="{_escaped(part)}">{_escaped(part)}</span>'
        if len(part) > _LONG_WORD
        else _escaped(part)
        for part in _UP_TO_A_SEPARATOR.findall(word)
    )


def _escaped(text: str) -> str:
    return escape(_UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text))

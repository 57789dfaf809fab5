"""Charts as inline SVG.

Positions are percentages of a box whose size the style sheet sets. So a chart fills any width,
while its text and lines keep their size. Names from the data are HTML beside the SVG, and can wrap.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from spark_hist_boost.cli.report.markup import Content, Html, number, plain, table, tag

STYLES = "first", "second", "third", "fourth"  # the colours, in the style sheet
_STEPS = 5  # An axis has about this many.
_AXIS_LETTERS = 38  # What fits below a chart on a phone.
_FEW_POINTS = 32  # A line of no more points has a dot on each.
_BOX = 1000  # Lines are drawn in a square of this size, which is stretched over the chart.
_SUFFIXES = {1e12: "T", 1e9: "B", 1e6: "M", 1e3: "k"}
# The steps of an axis of time: NumPy's unit, how many of them, and how a tick is written.
_TIME_STEPS = [
    *(("s", count, "%H:%M:%S") for count in (1, 15)),
    *(("m", count, "%H:%M") for count in (1, 5, 15)),
    *(("h", count, "%d %b %H:%M") for count in (1, 6)),
    *(("D", count, "%d %b") for count in (1, 2, 7, 14)),
    *(("M", count, "%b") for count in (1, 2, 3, 6)),
    *(("Y", count, "%Y") for count in (1, 2, 5, 20, 100, 2000)),
]


class Line(NamedTuple):
    """Points to join. A line without a name is left out of the legend."""

    name: Content
    xs: Any  # numbers, or datetime64
    ys: Any
    style: str = "first"  # one of STYLES, or the dashed "guide"
    band: tuple[Any, Any] | None = None  # the lower and the upper edge of a shaded area
    has_dots: bool = True  # on its points, if they are few


class _Scale:
    """A map from values to shares of an axis, with its ticks."""

    def __init__(self, values: np.ndarray, *, as_percent: bool, is_rounded: bool) -> None:
        finite = _numbers(values)
        finite = finite[np.isfinite(finite)]
        low, high = (finite.min(), finite.max()) if len(finite) else (0.0, 1.0)
        if high - low <= 1e-9 * abs(high):
            margin = 86400.0 if values.dtype.kind == "M" else abs(high) / 10 or 1.0
            low, high = low - margin * (low != 0), high + margin
        if values.dtype.kind == "M":
            ticks, labels = _time_ticks(low, high)
        else:
            ticks = _round_ticks(low, high, are_whole=values.dtype.kind == "i")
            labels = _tick_labels(ticks, as_percent)
            low, high = (ticks[0], ticks[-1]) if is_rounded else (low, high)
        self._ends = low, high
        slack = (high - low) * 1e-9
        pairs = zip(ticks, labels, strict=True)
        self.ticks = [(at, label) for at, label in pairs if low - slack <= at <= high + slack]

    def __call__(self, values: Any) -> np.ndarray:
        low, high = self._ends
        return (_numbers(np.asarray(values)) - low) / (high - low)


def plot(
    lines: Sequence[Line], x: Content, y: Content, *, percent: str = "", zero: bool = False
) -> Html:
    """Draw lines. `percent` names the axes that show shares, and `zero` makes y reach 0."""
    xs = np.concatenate([line.xs for line in lines])
    heights = [ys for line in lines for ys in (line.ys, *(line.band or ()))]
    ys = np.concatenate([*heights, [0.0] * zero])
    across = _Scale(xs, as_percent="x" in percent, is_rounded=False)
    up = _Scale(ys, as_percent="y" in percent, is_rounded=True)
    shapes = (shape for line in reversed(lines) for shape in _shapes(line, across, up))
    stretched = tag("svg", shapes, viewBox=f"0 0 {_BOX} {_BOX}", preserveAspectRatio="none")
    dots = (dot for line in reversed(lines) for dot in _dots(line, across, up))
    margin = max(len(label) for _, label in up.ticks)
    keys = [tag("span", tag("i", class_=one.style), one.name) for one in lines if one.name]
    return tag(
        "div",
        tag("p", tag("span", y), keys, class_="legend"),
        tag(
            "div",
            tag("svg", _axes(across, up), stretched, dots, role="img", aria_label="Chart"),
            style=f"margin-left:{margin + 1.5}ch",
        ),
        tag("p", x, class_="axis"),
        class_="plot",
    )


def bars(
    names: Sequence[Content],
    values: Any,
    write: Callable[[float], str] = number,
    margins: Any = None,
) -> Html:
    """Draw a bar for each name. With `margins`, a bar that is within its own of 0 is grey."""
    values = np.nan_to_num(np.asarray(values, float), posinf=0, neginf=0)
    spreads = np.zeros(len(values)) if margins is None else np.nan_to_num(margins)
    low, high = min((values - spreads).min(), 0), max((values + spreads).max(), 0)

    def bar(value: float, spread: float) -> Html:
        zero, end, left, right = (np.array([0, value, value - spread, value + spread]) - low) / (
            high - low or 1
        )
        style = "faint" if abs(value) <= spread else "first" if value > 0 else "second"
        box = {"x": _at(min(zero, end)), "width": _at(abs(end - zero)), "height": "100%"}
        whisker = tag("line", x1=_at(left), x2=_at(right), y1="50%", y2="50%") if spread else None
        return tag("svg", tag("rect", class_=style, **box), whisker, aria_hidden="true")

    rows = zip(names, map(bar, values, spreads), map(write, values), strict=True)
    return table([], rows, "bars")


def _shapes(line: Line, across: _Scale, up: _Scale) -> Iterator[Html]:
    def points(xs: np.ndarray, ys: np.ndarray) -> str:
        pairs = zip(across(xs) * _BOX, (1 - up(ys)) * _BOX, strict=True)
        return " ".join(dict.fromkeys(f"{x:.0f},{y:.0f}" for x, y in pairs if np.isfinite(x + y)))

    if line.band:
        low, high = line.band
        outline = f"{points(line.xs, low)} {points(line.xs[::-1], high[::-1])}"
        yield tag("polygon", points=outline, class_=line.style)
    yield tag("polyline", points=points(line.xs, line.ys), class_=line.style)


def _dots(line: Line, across: _Scale, up: _Scale) -> Iterator[Html]:
    if line.has_dots and line.style != "guide" and len(line.xs) <= _FEW_POINTS:
        for x, y in zip(across(line.xs), 1 - up(line.ys), strict=True):
            if np.isfinite(x + y):
                yield tag("circle", cx=_at(x), cy=_at(y), r=2.5, class_=line.style)


def _axes(across: _Scale, up: _Scale) -> Iterator[Html]:
    for value, label in up.ticks:
        y = _at(1 - up(value))
        yield tag("line", x1=0, x2="100%", y1=y, y2=y)
        yield tag("text", plain(label), x=-6, y=y, dy=4, text_anchor="end")
    letters = sum(len(label) + 2 for _, label in across.ticks)
    for value, label in across.ticks[:: max(-(-letters // _AXIS_LETTERS), 1)]:
        share = across(value)
        x, is_at_edge = _at(share), len(label) > 4 and share > 0.93
        yield tag("line", x1=x, x2=x, y1="100%", y2="100%", class_="tick")
        anchor = "end" if is_at_edge else "middle"
        yield tag(
            "text", plain(label), x=x, y="100%", dy=18, dx=12 * is_at_edge, text_anchor=anchor
        )


def _at(share: Any) -> str:
    return f"{100 * share:.1f}%"


def _numbers(values: np.ndarray) -> np.ndarray:
    """Return floats, with times as seconds since 1970."""
    if values.dtype.kind == "M":
        return (values.astype("M8[ms]") - np.datetime64(0, "ms")) / np.timedelta64(1, "s")
    return values.astype(float)


def _round_ticks(low: float, high: float, *, are_whole: bool) -> np.ndarray:
    """Return multiples of a round step, which reach beyond both ends."""
    rough = max(high / _STEPS - low / _STEPS, are_whole)
    power = 10 ** np.floor(np.log10(rough))
    step = power * min(m for m in (1, 2, 5, 10) if m * power >= rough * 0.8)
    return np.arange(np.floor(low / step + 1e-9), np.ceil(high / step - 1e-9) + 1) * step


def _tick_labels(ticks: np.ndarray, as_percent: bool) -> list[str]:
    largest = np.abs(ticks).max()
    unit, suffix = next(((u, s) for u, s in _SUFFIXES.items() if 1e4 <= largest >= u), (1, ""))
    if as_percent or largest >= 1e15:
        unit, suffix = (0.01, "%") if as_percent else (1, "")
    labels = (f"{tick / unit:.10g}{suffix}" if tick else "0" for tick in ticks)
    return [label.replace("-", "\N{MINUS SIGN}") for label in labels]


def _time_ticks(low: float, high: float) -> tuple[np.ndarray, list[str]]:
    """Return the starts of round units of time between the ends, and their labels."""
    ends = np.array([low, high]).astype("M8[s]")
    for unit, count, pattern in _TIME_STEPS:  # noqa: B007 (The last step's pattern is used.)
        first, last = ends.astype(f"M8[{unit}]").astype(int)
        if last - first <= count * (_STEPS + 1):
            break
    times = np.arange(first // count * count, last + 1, count).astype(f"M8[{unit}]").astype("M8[s]")
    times = times[times >= ends[0]]
    labels = [time.strftime(pattern) for time in pd.DatetimeIndex(times)]
    years = (str(time)[:4] for time in times)  # Among months, a year stands for its January.
    labels = [year if label == "Jan" else label for year, label in zip(years, labels, strict=True)]
    return _numbers(times), [label.lstrip("0") if "%d" in pattern else label for label in labels]

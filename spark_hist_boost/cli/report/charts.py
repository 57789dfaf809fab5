"""Charts as inline SVG. All text is escaped here, and `x` and `y` are the titles of the axes."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import repeat

import numpy as np

_INK = "#2563b8"
_WIDTH, _HEIGHT, _TOP, _BOTTOM, _RIGHT = 480, 290, 12, 44, 28
_AXIS_MARGIN, _NAME_MARGIN, _ROW, _LONGEST_NAME = 68, 170, 22, 24

Series = tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]


class _Scale:
    """A map from values to pixels, whose range starts and ends at round ticks."""

    def __init__(self, values: np.ndarray, start: float, end: float) -> None:
        finite = values[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if len(finite) else (0.0, 1.0)
        rough = (high - low or abs(high) or 1.0) / 5
        power = 10 ** np.floor(np.log10(rough))
        step = power * min(m for m in (1, 2, 5, 10) if m * power >= rough * 0.999)
        first = np.floor(low / step + 1e-9)
        self.ticks = np.arange(first, max(np.ceil(high / step - 1e-9), first + 1) + 1) * step
        self._pixels = start, end

    def __call__(self, values: object) -> np.ndarray:
        return np.interp(np.asarray(values, float), self.ticks[[0, -1]], self._pixels)


def plot(series: Series, x: str, y: str, *, dots: bool = False, guide: Series | None = None) -> str:
    """Draw a line or a scatter plot, with a dashed `guide` line behind it."""
    drawn = [series, guide] if guide else [series]
    across = _Scale(np.concatenate([xs for xs, _ in drawn]), _AXIS_MARGIN, _WIDTH - _RIGHT)
    up = _Scale(np.concatenate([ys for _, ys in drawn]), _HEIGHT - _BOTTOM, _TOP)
    parts = [*_x_axis(across, x, _HEIGHT), *_y_axis(up, y)]
    if guide:
        parts.append(_line(across(guide[0]), up(guide[1]), "#999", 'stroke-dasharray="4"'))
    xs, ys = across(series[0]), up(series[1])
    parts += map(_dot, xs, ys, repeat(_INK)) if dots else [_line(xs, ys, _INK, 'stroke-width="2"')]
    return _svg(parts, _HEIGHT, f"{y} by {x}")


def bars(values: Mapping[str, float], x: str) -> str:
    """Draw a horizontal bar for each name."""
    scale, height, parts = _rows(list(values), np.array([0, *values.values()], float), x)
    for index, value in enumerate(values.values()):
        left, right = sorted(scale([0, value]))
        box = f'x="{left:.1f}" y="{_middle(index) - 7}" width="{right - left:.1f}" height="14"'
        parts.append(f'<rect {box} fill="{_INK}"><title>{value:.4g}</title></rect>')
    return _svg(parts, height, x)


def strips(rows: Mapping[str, tuple[np.ndarray, np.ndarray]], x: str) -> str:
    """Draw each name's values as dots, with shades from 0 (blue) to 1 (red), or NaN (grey)."""
    extent = np.concatenate([[0], *(values for values, _ in rows.values())])
    scale, height, parts = _rows(list(rows), extent, x)
    for index, (values, shades) in enumerate(rows.values()):
        # Steps of the golden ratio spread the dots evenly over the strip's height.
        heights = _middle(index) + (np.arange(len(values)) * 0.618 % 1 - 0.5) * (_ROW - 8)
        parts += map(_dot, scale(values), heights, map(_shade, shades))
    return _svg(parts, height, x)


def _rows(names: list[str], values: np.ndarray, x: str) -> tuple[_Scale, int, list[str]]:
    scale = _Scale(values, _NAME_MARGIN, _WIDTH - _RIGHT)
    height = _TOP + _ROW * len(names) + _BOTTOM
    parts = list(_x_axis(scale, x, height))
    for index, name in enumerate(names):
        short = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "\u2026"
        label = _text(_NAME_MARGIN - 8, _middle(index) + 4, short, "end")
        parts.append(f"<g><title>{escape(name)}</title>{label}</g>")
    return scale, height, parts


def _middle(row: int) -> int:
    return _TOP + _ROW * row + _ROW // 2


def _x_axis(scale: _Scale, title: str, height: int) -> Iterator[str]:
    for tick, at in zip(scale.ticks, scale(scale.ticks), strict=True):
        yield _line([at, at], [_TOP, height - _BOTTOM], "#e4e4e4")
        yield _text(at, height - _BOTTOM + 16, f"{tick + 0:g}")
    yield _text(scale(scale.ticks).mean(), height - 6, title)


def _y_axis(scale: _Scale, title: str) -> Iterator[str]:
    for tick, at in zip(scale.ticks, scale(scale.ticks), strict=True):
        yield _line([_AXIS_MARGIN, _WIDTH - _RIGHT], [at, at], "#e4e4e4")
        yield _text(_AXIS_MARGIN - 6, at + 4, f"{tick + 0:g}", "end")
    yield _text(-scale(scale.ticks).mean(), 11, title, "middle", 'transform="rotate(-90)"')


def _line(xs: Sequence | np.ndarray, ys: Sequence | np.ndarray, colour: str, more: str = "") -> str:
    pairs = zip(xs, ys, strict=True)
    points = dict.fromkeys(f"{x:.1f},{y:.1f}" for x, y in pairs if np.isfinite(x + y))
    return f'<polyline points="{" ".join(points)}" fill="none" stroke="{colour}" {more}/>'


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" fill="{colour}"/>'


def _shade(share: float) -> str:
    return "#888" if np.isnan(share) else f"rgb({30 + 200 * share:.0f},80,{220 - 170 * share:.0f})"


def _text(x: float, y: float, text: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {more}>{escape(text)}</text>'


def _svg(parts: list[str], height: int, title: str) -> str:
    box = f'viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(title)}"'
    return f"<svg {box}>{''.join(parts)}</svg>"

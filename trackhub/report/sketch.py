"""Curves as small pictures for a notebook. They are plain SVG, so they show in a saved or untrusted notebook too."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trackhub.report.thinning import as_logged, stretches_of, thin
from trackhub.runs import Series
from trackhub.support.keys import by_importance

COLORS = ("#2f6fed", "#f0731d", "#17a673", "#dc3a55", "#8b5cf6", "#0fb0cf", "#c99a06", "#e561b8", "#7a8699", "#7fa81c")
MAX_PANELS = 9
MAX_POINTS = 300
MARKED_POINTS = 20
NAME_WIDTH = 40
_WIDTH, _HEIGHT = 320, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 312, 10, 150
_LARGEST = 1e300  # The difference of two larger numbers could overflow.


class Line(NamedTuple):
    """The points to draw of one curve."""

    steps: NDArray[np.float64]
    values: NDArray[np.float64]
    stretches: NDArray[np.intp]


Lines = list[tuple[int, Line]]
"""A panel's lines, each with the number of its run."""


def thinned(series: Series) -> Line:
    """Return few enough points to draw, with the curve's outline."""
    logged = as_logged(series)
    stretches = stretches_of(logged)
    kept = thin(logged.values, stretches, MAX_POINTS)
    return Line(logged.steps[kept].astype(np.float64), logged.values[kept], stretches[kept])


def leading_keys(keys: Iterable[str]) -> list[str]:
    """Return the keys that get a panel: losses and scores first, and the machine's readings last."""
    return sorted(keys, key=by_importance)[:MAX_PANELS]


def figure(title: str, panels: Mapping[str, Lines], legend: Sequence[str], key_count: int) -> str:
    """Return HTML with a panel for each key. `legend` has the runs' names, by their numbers."""
    entries = (
        f'<span style="margin-right:14px;white-space:nowrap"><span style="color:{color}">■</span> {_text(name)}</span>'
        for name, color in zip(legend, COLORS, strict=False)
    )
    pictures = "".join(_panel(key, lines) for key, lines in panels.items() if lines)
    more = f"{key_count - len(panels):,} more key(s) are not drawn." if key_count > len(panels) else ""
    # The classes keep notebooks from reading a name with dollar signs as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="font:12px sans-serif"><b>{_text(title)}</b>'
        f'<div>{" ".join(entries)}</div><div style="display:flex;flex-wrap:wrap;gap:8px">{pictures}</div>{more}</div>'
    )


def _panel(key: str, lines: Lines) -> str:
    first = min(line.steps.min() for _, line in lines)
    last = max(line.steps.max() for _, line in lines)
    low, high = _value_range([line.values for _, line in lines])
    shapes = [f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#888" stroke-opacity=".5"/>']
    for number, (steps, values, stretches) in lines:
        finite = np.isfinite(values)
        xs = _scaled(steps, first, last, _LEFT, _RIGHT)
        ys = _scaled(values[finite].clip(low, high), low, high, _BOTTOM, _TOP)
        color = COLORS[number]
        for places in np.split(np.column_stack([xs[finite], ys]), np.flatnonzero(np.diff(stretches[finite])) + 1):
            points = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
            shapes.append(f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="1.3"/>')
            if len(ys) <= MARKED_POINTS or len(places) == 1:
                shapes += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" fill="{color}"/>' for x, y in places]
        shapes += [_label("✕", x, _TOP + 4, "middle", color) for x in xs[~finite][:1]]
    heights = [(low, (_TOP + _BOTTOM) / 2)] if low == high else [(high, _TOP), (low, _BOTTOM)]
    if any(np.isfinite(line.values).any() for _, line in lines):
        shapes += [_label(f"{value:.4g}", _LEFT - 4, y + 3, "end") for value, y in heights]
    shapes += [_label(f"{first:,.0f}", _LEFT, _HEIGHT - 6, "start"), _label(f"{last:,.0f}", _RIGHT, _HEIGHT - 6, "end")]
    heading = f'<div style="text-align:center;overflow-wrap:anywhere">{_text(key)}</div>'
    picture = f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="10">{"".join(shapes)}</svg>'
    return f'<div style="width:{_WIDTH}px;margin-top:8px">{heading}{picture}</div>'


def _value_range(curves: Sequence[NDArray[np.float64]]) -> tuple[float, float]:
    """Return the range of the curves that end finite, if there are any, so that a blow-up flattens no other."""
    healthy = [values for values in curves if np.isfinite(values[-1])]
    values = np.concatenate(healthy or curves)
    values = values[np.isfinite(values)].clip(-_LARGEST, _LARGEST)
    return (values.min(), values.max()) if len(values) else (0.0, 0.0)


def _scaled(numbers: NDArray[np.float64], low: float, high: float, start: int, end: int) -> NDArray[np.float64]:
    shares = (numbers - low) / (high - low) if high > low else np.full(len(numbers), 0.5)
    return start + shares * (end - start)


def _label(text: str, x: float, y: float, anchor: str, color: str = "#888") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{color}">{text}</text>'


def _text(text: str) -> str:
    return html.escape(text.encode(errors="replace").decode())

"""Line plots with sliders, as HTML that needs no kernel, server or network.

Python computes a frame for every setting. The script in the page only chooses which one to show.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib.resources import files

import numpy as np
from matplotlib.ticker import LogLocator, MaxNLocator
from numpy.typing import ArrayLike, NDArray

from paperlib.errors import PaperlibError

GRID = 2000  # Points are rounded to this many steps along each axis.
STYLES = 4  # The colours and dashes in sliders.css.


class Slider:
    """One control. `start` joins `values` if it is not among them, and `style` is a format specification."""

    def __init__(self, label: str, values: Iterable[float], start: float, style: str = "g") -> None:
        self.label = label
        self.values = sorted({start, *(value for value in values if not np.isclose(value, start, atol=0))})
        self.start = self.values.index(start)
        self.texts = [format(value, style) for value in self.values]


@dataclass(frozen=True)
class Axis:
    """An axis that spans every frame, so that its limits are constant. A linear axis includes 0."""

    label: str
    log: bool = False
    style: str = "g"


@dataclass(frozen=True)
class Frame:
    """What one setting shows: named curves over `x`, the result in words, and perhaps a line at x = `cursor`."""

    x: ArrayLike
    curves: Mapping[str, ArrayLike]
    readout: str
    cursor: float | None = None


class _Scale:
    def __init__(self, axis: Axis, arrays: Iterable[ArrayLike]) -> None:
        values = np.concatenate([np.ravel(array) for array in arrays])
        if not np.isfinite(values).all() or (axis.log and values.min() <= 0):
            requirement = "finite and positive" if axis.log else "finite"
            raise PaperlibError(f"every {axis.label} must be {requirement}, got {values.min()} to {values.max()}")
        self.axis = axis
        self.low = values.min()
        self.high = values.max()
        if not axis.log:
            self.low = min(self.low, 0)
            self.high = max(self.high, 0)
        if self.low == self.high:
            self.high += 1

    def normalize(self, values: ArrayLike) -> NDArray[np.float64]:
        """Return each value's position along the axis, from 0 to 1."""
        values = np.asarray(values, dtype=np.float64)
        if self.axis.log:
            return np.log(values / self.low) / np.log(self.high / self.low)
        return (values - self.low) / (self.high - self.low)

    def list_ticks(self) -> list[tuple[float, str]]:
        locator: LogLocator | MaxNLocator = MaxNLocator(6, steps=[1, 2, 5, 10])
        if self.axis.log and self.high > 10 * self.low:
            locator = LogLocator(subs=[1] if self.high > 200 * self.low else [1, 2, 5], numticks=20)
        values = [value for value in locator.tick_values(self.low, self.high) if self.low <= value <= self.high]
        return [(float(self.normalize(value)), format(value, self.axis.style).replace("-", "−")) for value in values]


class Explorer:
    """A plot of `frame(*values)`, with one value from each slider. A notebook shows it as a cell's result.

    Every frame must name the same curves. `alt` describes the plot to those who cannot see it.
    """

    def __init__(self, sliders: Sequence[Slider], frame: Callable[..., Frame], x: Axis, y: Axis, alt: str) -> None:
        self.sliders = sliders
        self.alt = alt
        self.frames = [frame(*values) for values in itertools.product(*(slider.values for slider in sliders))]
        self.names = list(self.frames[0].curves)
        if not 0 < len(self.names) <= STYLES or any(list(item.curves) != self.names for item in self.frames):
            raise PaperlibError(f"every frame must name the same curves, between 1 and {STYLES} of them")
        self._x = _Scale(x, (item.x for item in self.frames))
        self._y = _Scale(y, (curve for item in self.frames for curve in item.curves.values()))

    def __repr__(self) -> str:
        return f"Sliders for {', '.join(slider.label for slider in self.sliders)}. {self.alt}"

    def _repr_html_(self) -> str:
        path_indices: dict[str, int] = {}  # Many frames share a curve.
        frames = [
            [frame.readout, *(path_indices.setdefault(path, len(path_indices)) for path in self._format_paths(frame))]
            for frame in self.frames
        ]
        grid = {"texts": [slider.texts for slider in self.sliders], "frames": frames, "paths": list(path_indices)}
        data = json.dumps(grid, ensure_ascii=False, separators=(",", ":")).replace("<", r"\u003c")
        shape = [len(slider.values) for slider in self.sliders]
        initial_frame = self.frames[np.ravel_multi_index([slider.start for slider in self.sliders], shape)]
        style, script = ((files("paperbook") / f"sliders.{kind}").read_text("utf-8") for kind in ("css", "js"))
        return (
            f'<div class="explorer"><style>{style}</style>{self._render_legend()}{self._render_plot(initial_frame)}'
            f"{''.join(map(_render_control, self.sliders))}"
            f'<div class="readout" role="status">{escape(initial_frame.readout)}</div>'
            f'<script type="application/json">{data}</script></div><script>{script}</script>'
        )

    def _format_paths(self, frame: Frame) -> list[str]:
        """Return SVG path data for the cursor, and then for each curve."""
        cursor = "" if frame.cursor is None else f"M{GRID * self._x.normalize(frame.cursor):.0f} 0v{GRID}"
        return [
            cursor,
            *(_format_path(self._x.normalize(frame.x), 1 - self._y.normalize(y)) for y in frame.curves.values()),
        ]

    def _render_legend(self) -> str:
        keys = (
            f'<span><svg aria-hidden="true"><path class="curve-{index}" d="M0 5h30"/></svg>{escape(name)}</span>'
            for index, name in enumerate(self.names)
        )
        return f'<div class="keys">{"".join(keys)}</div>'

    def _render_plot(self, frame: Frame) -> str:
        """Render the SVG. Only the curves scale with the page: text is positioned in percentages and keeps its size."""
        elements = []
        for position, text in self._x.list_ticks():
            elements.append(f'<line x1="{position:.2%}" x2="{position:.2%}" y2="100%"/>')
            elements.append(f'<text x="{position:.2%}" y="100%" dy="1.4em">{escape(text)}</text>')
        for position, text in self._y.list_ticks():
            elements.append(f'<line y1="{1 - position:.2%}" y2="{1 - position:.2%}" x2="100%"/>')
            elements.append(f'<text class="left" y="{1 - position:.2%}" dx="-0.5em" dy="0.35em">{escape(text)}</text>')
        elements.append(f'<text x="50%" y="100%" dy="2.9em">{escape(self._x.axis.label)}</text>')
        elements.append(f'<text class="above" dy="-0.9em">{escape(self._y.axis.label)}</text>')
        kinds = ["cursor", *(f"curve-{index}" for index in range(len(self.names)))]
        paths = (
            f'<path class="{kind}" d="{path}"/>' for kind, path in zip(kinds, self._format_paths(frame), strict=True)
        )
        return (
            f'<div class="plot"><svg role="img" aria-label="{escape(self.alt)}">{"".join(elements)}'
            f'<svg viewBox="0 0 {GRID} {GRID}" preserveAspectRatio="none">{"".join(paths)}</svg></svg></div>'
        )


def _format_path(x: NDArray[np.float64], y: NDArray[np.float64]) -> str:
    points = np.rint(GRID * np.column_stack([x, y])).astype(int)
    steps = " ".join(map(str, np.diff(points, axis=0).ravel())).replace(" -", "-")
    return f"M{points[0, 0]} {points[0, 1]}l{steps}"


def _render_control(slider: Slider) -> str:
    label = escape(slider.label)
    text = escape(slider.texts[slider.start])
    return (
        f'<label><span>{label}</span><input type="range" max="{len(slider.values) - 1}" value="{slider.start}" '
        f'aria-label="{label}" aria-valuetext="{text}"><span aria-hidden="true">{text}</span></label>'
    )

"""A result's table, as text and as HTML with a small histogram in each row."""

import html
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..grid import Grid
from ..serialise.leaves import LeafType
from .statistics import Summary

TEXT_ROWS = 12
HTML_ROWS = 48
_ROWS_PER_LEAF = 4
_BARS = 24
# It stands out from white and from black. Text takes the theme's own colour.
_BLUE = "#3a86d0"
# A few far values would squeeze all the others into one bar.
_TAIL = 0.005


class Row(NamedTuple):
    """One value of a leaf, at one point."""

    leaf: int
    point: int
    column: int
    cells: list[str]


class Table(NamedTuple):
    """The first rows of a result's statistics, and how many more there are."""

    title: str
    header: list[str]
    rows: list[Row]
    hidden: int

    @classmethod
    def of(
        cls,
        title: str,
        outputs: Sequence[tuple[str, LeafType, Summary]],
        grid: Grid,
        counts: np.ndarray,
        most: int,
    ) -> "Table":
        sizes = [
            0 if x.is_key else grid.points * math.prod(x.shape) for _, x, _ in outputs
        ]
        share = most // max(sum(map(bool, sizes)), 1) if grid.shape else 0
        each = (
            itertools.islice(_rows(i, *x, grid, counts), max(share, _ROWS_PER_LEAF))
            for i, x in enumerate(outputs)
            if sizes[i]
        )
        rows = list(itertools.islice(itertools.chain.from_iterable(each), most))
        where = [*grid.coordinates, "count"] if grid.shape else []
        header = ["", *where, "mean", "stderr", "min", "max"]
        return cls(title, header, rows, sum(sizes) - len(rows))

    def text(self) -> str:
        rows = [self.header, *(row.cells for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]
        more = [f"and {self.hidden:,} more"] if self.hidden else []
        return "\n".join([self.title, *lines, *more])

    def html(self, samples: Sequence[np.ndarray], note: str) -> str:
        """With a histogram of each row's sample."""
        pictures = list(map(_picture, samples))
        header = "".join(_cell("th", x, i) for i, x in enumerate(self.header))
        if any(pictures):
            header += '<th colspan="3" style="text-align:center">histogram</th>'
        body = [
            "".join(_cell("td", x, i) for i, x in enumerate(row.cells)) + picture
            for row, picture in zip(self.rows, pictures)
        ]
        notes = [f"And {self.hidden:,} more."] if self.hidden else []
        notes += [note] if any(pictures) and note else []
        return (
            # The classes keep MathJax from reading a name with dollars as a formula.
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<div><b>{_escaped(self.title)}</b></div>"
            '<table style="margin:0.3em 0;border-collapse:collapse;'
            f'font-variant-numeric:tabular-nums"><thead><tr>{header}</tr></thead>'
            f"<tbody>{''.join(f'<tr>{row}</tr>' for row in body)}</tbody></table>"
            f'<div style="opacity:0.75;font-size:85%">{_escaped(" ".join(notes))}</div>'
            "</div>"
        )


def _rows(
    index: int,
    name: str,
    leaf: LeafType,
    summary: Summary,
    grid: Grid,
    counts: np.ndarray,
) -> Iterator[Row]:
    fields = (summary.mean, 6), (summary.stderr, 2), (summary.min, 6), (summary.max, 6)
    for column in range(math.prod(leaf.shape)):
        at = np.unravel_index(column, leaf.shape)
        label = name + (f"[{','.join(map(str, at))}]" if at else "")
        for point in range(grid.points):
            where = np.unravel_index(point, grid.shape)
            cells = [_number(x[i]) for x, i in zip(grid.coordinates.values(), where)]
            cells += [f"{counts[point]:,}"] if grid.shape else []
            for x, digits in fields:
                cells.append("" if x is None else f"{x[where + at].item():.{digits}g}")
            yield Row(index, point, column, [label, *cells])


def _number(x: np.generic) -> str:
    value = x.item()
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def _escaped(text: str) -> str:
    # A lone surrogate could not be sent to a notebook.
    return html.escape(text.encode(errors="backslashreplace").decode())


def _cell(tag: str, text: str, position: int) -> str:
    side = "right" if position else "left"
    style = f"text-align:{side};padding:0.15em 0.6em;white-space:nowrap"
    return f'<{tag} style="{style}">{_escaped(text)}</{tag}>'


def _picture(sample: np.ndarray) -> str:
    """Three cells: a histogram of the finite values, between the ends of its range."""
    values = np.sort(sample[np.isfinite(sample)]).astype(np.float64)
    if not len(values):
        return ""
    tail = int(_TAIL * len(values))
    if values[tail] < values[-1 - tail]:
        low, high = values[tail], values[-1 - tail]
        values = values[(low <= values) & (values <= high)]
    low, high = values[0], values[-1]
    half = high / 2 - low / 2  # The whole may overflow.
    if half < 2**31 and (values == np.rint(values)).all():
        # Bars that held different numbers of integers would look like a comb.
        places = (values - low) // math.ceil((2 * half + 1) / _BARS)
    else:
        places = np.minimum((values / 2 - low / 2) / (half or 1) * _BARS, _BARS - 1)
    counts = np.bincount(places.astype(int))
    width = 96 / max(len(counts), 6)
    heights = np.where(counts, np.maximum(20 * counts / counts.max(), 1), 0)
    left = (96 - width * len(counts)) / 2
    bars = "".join(
        f"M{left + i * width:.1f} 20v-{height:.1f}h{width - 0.6:.1f}V20z"
        for i, height in enumerate(heights)
        if height
    )
    digits = next((d for d in range(3, 17) if f"{low:.{d}g}" != f"{high:.{d}g}"), 5) + 1
    end = '<td style="text-align:{};padding:0 0.3em;opacity:0.75;font-size:85%">{}</td>'
    return (
        end.format("right", f"{low:.{digits}g}")
        + '<td style="padding:0.15em 0"><svg xmlns="http://www.w3.org/2000/svg" '
        'width="96" height="20" viewBox="0 0 96 20" role="img" aria-label="histogram" '
        f'style="display:block"><path d="{bars}" fill="{_BLUE}"/>'
        "</svg></td>" + end.format("left", f"{high:.{digits}g}")
    )

"""A report's lines, as text and as HTML for a notebook."""

import html
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .hotspots import Hotspot, Hotspots

_CELL = "text-align:left;vertical-align:top;padding:0.15em 0.6em"
# They are translucent, so that they suit a light theme and a dark one.
_COLOURS = {"lanes": "#2da44e44", "xla": "#e8890044", "all": "#3b82f644"}


class Line(NamedTuple):
    """Text at some depth, after a short tag or a share of the time."""

    depth: int
    text: str
    tag: str = ""
    share: float | None = None

    def __str__(self) -> str:
        tag = self.tag if self.share is None else f"{self.share:4.0%}"
        return "  " * self.depth + (f"{tag:<6}" if tag else "") + self.text


def _spot(spot: Hotspot) -> Line:
    text = f"`{spot.primitive}`" + (f" at {spot.source}" if spot.source else "")
    text += f" in {spot.library}" if spot.library else ""
    text += ", of unknown length" if spot.primitive == "while" else ""
    text += "" if spot.trips is None else f", {spot.trips:,} trips"
    return Line(1, text, share=spot.share)


def time_lines(hotspots: Hotspots) -> Iterator[Line]:
    for unit, spots in zip(("loop", "line"), hotspots):
        if spots:
            yield Line(0, f"Estimated time, by {unit}:")
            yield from map(_spot, spots)


def as_text(lines: Sequence[Line]) -> str:
    return "\n".join(map(str, lines))


def _escaped(text: str) -> str:
    # A file's name may have a lone surrogate, which could not be sent to a notebook.
    return html.escape(text.encode(errors="backslashreplace").decode())


def _badge(line: Line) -> str:
    if line.share is None:
        text, paint = line.tag, _COLOURS.get(line.tag, "#8884")
    else:
        text = f"{line.share:.0%}"
        paint = f"linear-gradient(to right,#e5484d77 {text},#8882 {text})"
    style = "display:inline-block;width:4.5em;text-align:center;border-radius:0.3em"
    return f'<span style="{style};background:{paint}">{_escaped(text)}</span>'


def _row(line: Line) -> str:
    text = _escaped(line.text)
    if not line.depth:
        return f'<tr><th colspan="2" style="{_CELL}">{text}</th></tr>'
    badge = _badge(line) if line.tag or line.share is not None else ""
    indent = f"padding-left:{0.6 + 1.5 * (line.depth - 1):.1f}em"
    return (
        f'<tr><td style="{_CELL}">{badge}</td>'
        f'<td style="{_CELL};{indent};overflow-wrap:anywhere">{text}</td></tr>'
    )


def as_html(lines: Sequence[Line]) -> str:
    # The classes keep MathJax from reading a name with dollars as a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        '<table style="border-collapse:collapse;table-layout:auto">'
        f"<tbody>{''.join(map(_row, lines))}</tbody></table></div>"
    )

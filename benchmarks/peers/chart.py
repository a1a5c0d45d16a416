"""All the results as one SVG: a row of panels for each workload, a panel for each measure."""

from collections.abc import Iterator
from html import escape

from .standings import Standing, figure, standings
from .workload import Measure, Result, Workload

MARGIN, PANEL, NAMES, BARS, ROW = 24, 430, 155, 205, 24
INK, FAINT, OURS, THEIRS = "#1f2328", "#59636e", "#0969da", "#afb8c1"


def chart(runs: list[tuple[Workload, list[Result]]], caption: str) -> str:
    shapes, top = [], MARGIN
    for workload, results in runs:
        panels = [(each, standings(results, each)) for each in workload.measures if each.is_speed]
        if rows := max((len(ranked) for _, ranked in panels), default=0):
            shapes.append(_text(MARGIN, top + 14, workload.title, size=16, weight="bold"))
            for column, (measure, ranked) in enumerate(panels):
                shapes.extend(_panel(measure, ranked, MARGIN + column * PANEL, top + 38))
            top += 72 + rows * ROW
    shapes.append(_text(MARGIN, top + 4, caption, size=11, colour=FAINT))
    size = f'width="{2 * (MARGIN + PANEL)}" height="{top + MARGIN}"'
    # A card of its own, as an embedded picture cannot tell the colour of the page behind it.
    card = f'<rect {size} rx="8" fill="#ffffff"/>'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="Helvetica, Arial, sans-serif">'
    return "\n".join([head, card, *shapes, "</svg>\n"])


def _panel(measure: Measure, ranked: list[Standing], left: int, top: int) -> Iterator[str]:
    better = "lower" if measure.lower_is_better else "higher"
    yield _text(left, top, f"{measure.label} ({better} is better)", size=12, colour=FAINT)
    for row, each in enumerate(ranked):
        x, y = left + NAMES, top + 10 + row * ROW
        width = max(1, round(BARS * each.value / max(other.value for other in ranked)))
        fill, weight = (OURS, "bold") if each.is_ours else (THEIRS, "normal")
        yield _text(left, y + 13, each.name, weight=weight)
        yield f'<rect x="{x}" y="{y}" width="{width}" height="17" rx="2" fill="{fill}"/>'
        yield _text(x + width + 6, y + 13, figure(each.value), weight=weight)


def _text(x: int, y: int, words: str, *, size: int = 13, weight: str = "normal", colour: str = INK) -> str:
    style = f'font-size="{size}" font-weight="{weight}" fill="{colour}"'
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'

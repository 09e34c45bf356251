"""Draws the lines of `compare --json` as a bar chart: `python3 benches/chart.py < results > chart.svg`."""

from __future__ import annotations

import json
import math
import sys
from html import escape
from typing import Any

WIDTH, TOP, ROW = 860, 64, 26
# Where the bars' axis starts and ends. The case is to its left, and the figures are to its right.
LEFT, RIGHT = 190, 590
INK, GRID, BETTER, WORSE = "#1f2933", "#d9dee3", "#1f6fb2", "#c2570c"


def gain(line: dict[str, Any]) -> float:
    ratio: float = line["ours"] / line["peer"]
    return ratio if line["unit"].endswith("/s") else 1 / ratio


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{INK}" {attributes}>{escape(content)}</text>'


def draw(lines: list[dict[str, Any]]) -> str:
    powers = [math.log2(gain(line)) for line in lines]
    least, most = math.floor(min(0, *powers)), math.ceil(max(1, *powers) + 0.5)
    bottom = TOP + ROW * len(lines)

    def place(power: float) -> float:
        return LEFT + (RIGHT - LEFT) * (power - least) / (most - least)

    parts = [
        f'<rect width="{WIDTH}" height="{bottom + 16}" fill="white"/>',
        text(16, 26, "How many times faster or leaner than the best peer (log scale)", 'font-weight="bold"'),
        text(RIGHT + 20, TOP - 8, "ours, and the peer"),
    ]
    for tick in range(least, most + 1):
        parts.append(f'<path d="M{place(tick):.0f} {TOP}V{bottom}" stroke="{GRID if tick else INK}"/>')
        parts.append(text(place(tick), TOP - 8, f"{2.0**tick:g}x", 'text-anchor="middle"'))
    for row, (line, power) in enumerate(zip(lines, powers, strict=True)):
        y, (start, end) = TOP + ROW * row, sorted([place(0), place(power)])
        colour = BETTER if power >= 0 else WORSE
        parts += [
            text(LEFT - 10, y + 17, line["case"], 'text-anchor="end"'),
            f'<rect x="{start:.0f}" y="{y + 5}" width="{end - start:.0f}" height="16" fill="{colour}"/>',
            text(end + 6, y + 17, f"{gain(line):.2f}x", 'font-weight="bold"'),
            text(RIGHT + 20, y + 17, f"{number(line['ours'])} and {number(line['peer'])} {line['unit']}"),
        ]
    frame = f'viewBox="0 0 {WIDTH} {bottom + 16}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>"])


if __name__ == "__main__":
    results = [json.loads(line) for line in sys.stdin if line.strip()]
    if not results:
        sys.exit("error: no results on standard input; pipe in `benches/compare --json`")
    print(draw(results))

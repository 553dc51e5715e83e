"""Latency against throughput, as SVG."""

import math
from collections.abc import Sequence

from modelport.tools.bench.load import Level
from modelport.tools.showing import figure

_WIDTH, _HEIGHT = 860, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 830, 40, 370
_LINES = {"p50": "#2b7bd6", "p99": "#d9622b"}


def svg(levels: Sequence[Level]) -> str:
    points = [(level, level.latency_ms) for level in levels if level.latency_ms]
    if not points:
        return ""
    across = _ticks(max(level.rate for level, _ in points))
    up = _ticks(max(latency["p99"] for _, latency in points))

    def x(rate: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * rate / across[-1], 1)

    def y(ms: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * ms / up[-1], 1)

    parts = [
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, "requests a second"),
        _text(_LEFT, _TOP - 20, "latency, ms"),
    ]
    for rate in across:
        parts.append(f'<path d="M{x(rate)} {_TOP}V{_BOTTOM}" stroke="#8884"/>')
        parts.append(_text(x(rate), _BOTTOM + 20, f"{rate:,g}"))
    for ms in up:
        parts.append(f'<path d="M{_LEFT} {y(ms)}H{_RIGHT}" stroke="#8884"/>')
        parts.append(_text(_LEFT - 8, y(ms) + 4, f"{ms:,g}", "end"))
    for number, (name, colour) in enumerate(_LINES.items()):
        line = " ".join(f"{x(level.rate)},{y(latency[name])}" for level, latency in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(_text(_RIGHT - 60 + 50 * number, _TOP - 20, f"● {name}", "end", colour))
        for level, latency in points:
            load = f"{level.concurrency} at once" if level.concurrency else "open loop"
            parts.append(
                f'<circle cx="{x(level.rate)}" cy="{y(latency[name])}" r="4" fill="{colour}">'
                f"<title>{load}: {figure(level.rate)}/s, {figure(latency[name])} ms</title>"
                "</circle>"
            )
    about = 'role="img" aria-label="Latency against throughput; the table has the same figures"'
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {about}>{"".join(parts)}</svg>'


def _ticks(most: float) -> list[float]:
    """Round numbers from 0, of which the last is at least `most`."""
    most = max(most, 1e-3)
    unit = 10.0 ** math.floor(math.log10(most / 5))
    step = next(unit * n for n in (1, 2, 5, 10) if most / (unit * n) <= 6)
    return [n * step for n in range(math.ceil(most / step) + 1)]


def _text(x: float, y: float, text: str, anchor: str = "middle", fill: str = "currentColor") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{fill}">{text}</text>'

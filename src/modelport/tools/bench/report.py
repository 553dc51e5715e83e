"""A benchmark's result: as a table, as JSON, and as a page that needs no other file."""

import json
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from html import escape

import modelport
from modelport.tools.bench import plot
from modelport.tools.bench.load import PERCENTILES, Level
from modelport.tools.showing import figure

_LIMITED = (
    "* The client was the limit: it was busy or behind, so the server may do more. "
    "Run several, on another machine."
)
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 56rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; text-align: right; border-bottom: 1px solid #8884 }
svg { width: 100%; font-size: 13px }
"""


@dataclass
class BenchReport:
    """Its fields are those of the JSON."""

    url: str
    model: str
    request: str
    version: int = 1
    made_by: str = f"modelport {modelport.__version__}"
    time: str = field(default_factory=lambda: time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))
    levels: list[Level] = field(default_factory=list)

    def json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    def notes(self) -> list[str]:
        errors = sum((Counter(level.errors) for level in self.levels), Counter[str]())
        notes = [f"{count} failed: {why}" for why, count in errors.most_common(5)]
        return notes + [_LIMITED] * any(level.client_limited for level in self.levels)

    def html(self, tokens: bool) -> str:
        rows = [cells(level, tokens) for level in self.levels]
        head = "".join(f"<th>{name}</th>" for name in (rows[0] if rows else ()))
        body = "".join(f"<tr><td>{'</td><td>'.join(row.values())}</td></tr>" for row in rows)
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes())
        return (
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width">'
            f"<title>{escape(self.model)}: modelport bench</title><style>{_STYLE}</style>\n"
            f"<h1>{escape(self.model)}</h1>"
            f"<p>{escape(self.url)}: {escape(self.request)}<br>{self.time}, {self.made_by}</p>\n"
            f"{plot.svg(self.levels)}\n<table><tr>{head}</tr>{body}</table>\n{notes}</html>\n"
        )


def cells(level: Level, tokens: bool) -> dict[str, str]:
    """By their headings."""
    made = {"callers": str(level.concurrency)} if level.concurrency else {}
    made |= {"offered/s": f"{level.offered_rate:g}"} if level.offered_rate else {}
    made["requests/s"] = figure(level.rate) + "*" * level.client_limited
    made |= {f"{name} ms": figure((level.latency_ms or {}).get(name)) for name in PERCENTILES}
    if tokens:
        made["tokens/s"] = figure(level.tokens_per_second)
        for name in ("p50", "p99"):
            made[f"first token {name} ms"] = figure((level.first_token_ms or {}).get(name))
    return made | {"errors": str(sum(level.errors.values()))}

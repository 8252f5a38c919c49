"""Print figures as Markdown, and draw their ratios."""

import math
import os
import platform
import re
import sys
from html import escape
from pathlib import Path
from typing import NamedTuple

import psutil

from amqp_server.management.perf import traffic
from harness.brokers import OURS, RABBITMQ
from harness.measuring import Sample


class Row(NamedTuple):
    """Each side is what `attempt` returns."""

    name: str
    ours: Sample | str | None
    theirs: Sample | str | None = None
    by_cpu: bool = False  # the client is the limit, so the broker's processor time is the measure

    @property
    def failures(self):
        sides = {OURS: self.ours, RABBITMQ: self.theirs}
        return [f"{self.name}, {who}: {why}" for who, why in sides.items() if isinstance(why, str)]

    @property
    def ratio(self):
        """Above 1, ours is better."""
        ours, theirs = self.ours, self.theirs
        if not (isinstance(ours, Sample) and isinstance(theirs, Sample)):
            return None
        if self.by_cpu:
            return theirs.cpu_us / ours.cpu_us
        return ours.value / theirs.value if ours.unit.endswith("/s") else theirs.value / ours.value

    def cells(self):
        sides = self.ours, self.theirs
        ratio = f"{_number(self.ratio)}x{' CPU' * self.by_cpu}" if self.ratio else ""
        costs = [_number(getattr(side, "cpu_us", None)) for side in sides]
        share = getattr(self.ours, "client_cpu", None)
        return [self.name, *map(_figure, sides), ratio, *costs, f"{share:.0%}" if share else ""]


def _number(value):
    return "" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _figure(side):
    if isinstance(side, Sample):
        return f"{_number(side.value)} {side.unit}"
    return "failed" if side else "n/a"


def markdown_row(cells):
    return f"| {' | '.join(cells)} |"


def progress(row):
    print(markdown_row(row.cells()), *row.failures, sep="\n", file=sys.stderr, flush=True)
    return row


def worst_first(rows):
    return sorted(rows, key=lambda row: 0 if row.failures else row.ratio or math.inf)


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()} with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release()}"
    )


def setting(descriptions):
    generator = "uncompiled" if traffic.__file__.endswith(".py") else "compiled"
    return f"{' and '.join(descriptions)}, on {machine()}. The load generator is {generator}."


def print_table(descriptions, rows):
    """Returns the exit status."""
    headings = ["Workload", OURS, RABBITMQ, "Ratio", "Our CPU, µs", "Its CPU, µs", "Client CPU"]
    print(setting(descriptions), "", markdown_row(headings), "|---" + "|--:" * 6 + "|", sep="\n")
    for row in rows:
        print(markdown_row(row.cells()))
    failures = [failure for row in rows for failure in row.failures]
    for failure in failures:
        print(f"\nFailed: {failure}")
    return 1 if failures else 0


def chart(rows):
    """An SVG with a bar for each ratio, and a line where the brokers would be level."""
    rows = sorted((row for row in rows if row.ratio), key=lambda row: -row.ratio)
    left, top, step, width = 130, 44, 26, 720
    scale = (width - left - 70) / max(1, *(row.ratio for row in rows), 0)
    bottom, level = top + step * len(rows), left + scale
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 30}" '
        f'width="{width}" font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{left}" y="24" font-weight="bold">How many times faster than RabbitMQ</text>',
    ]
    for number, row in enumerate(rows):
        y, length = top + number * step, row.ratio * scale
        colour = "#2f7fc1" if row.ratio >= 1 else "#c8553d"
        parts += [
            f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{escape(row.name)}</text>',
            f'<rect x="{left}" y="{y}" width="{length:.1f}" height="19" fill="{colour}"/>',
            f'<text x="{max(left + length, level) + 6:.1f}" y="{y + 14}">{row.ratio:.1f}x</text>',
        ]
    parts += [
        f'<path d="M{level:.1f} {top - 6}V{bottom}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{level:.1f}" y="{bottom + 16}" text-anchor="middle">RabbitMQ</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])

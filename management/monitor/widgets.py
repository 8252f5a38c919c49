"""The palette and small widgets. Colours are the terminal's own, to suit any theme.

Colour never carries a meaning alone: a word or a symbol says the same under NO_COLOR.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from amqp_server.management.monitor.trouble import Trouble

ACCENT = "cyan"
GOOD = "green"
WARNING = "yellow"
BAD = "red"
QUIET = "dim"
SELECTED = "reverse cyan"

_BLOCKS = " ▁▂▃▄▅▆▇█"


def line(*parts: str | Text | tuple[str, str]) -> Text:
    """Styled text that is cut short rather than wrapped. Nothing in it is read as markup."""
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def fit(text: Text, width: int, right: bool = False) -> Text:
    fitted = text.copy()
    fitted.truncate(max(width, 1), overflow="ellipsis")
    fitted.align("right" if right else "left", max(width, 0))
    return fitted


def spread(left: Text, right: Text, width: int) -> Text:
    """One line with `left` and `right` at its two ends. If they don't fit, `left` is cut."""
    return line(fit(left, width - right.cell_len), right)


@dataclass
class Sparkline:
    """The latest values, as many as fit, on a scale from zero to their peak."""

    values: Sequence[float]
    colour: str
    height: int = 1

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        shown = self.values[-options.max_width :]
        peak = max(shown, default=0) or 1
        eighths = [max(1, round(value / peak * self.height * 8)) for value in shown]
        for row in reversed(range(self.height)):
            bars = "".join(_BLOCKS[min(8, max(0, level - row * 8))] for level in eighths)
            unknown = (" " if row else "▁") * (options.max_width - len(shown))
            yield line((unknown, QUIET), (bars, self.colour))


def gauge(fraction: float, width: int) -> Text:
    filled = math.ceil(min(1, max(0, fraction)) * width)
    colour = BAD if fraction >= 1 else WARNING if fraction >= 0.8 else GOOD
    return line(("━" * filled, colour), ("─" * (width - filled), QUIET))


def card(
    title: str, body: RenderableType, height: int | None = None, colour: str = "", note: str = ""
) -> Panel:
    return Panel(
        body,
        box.ROUNDED,
        title=line((title, f"bold not dim {colour}")),
        title_align="left",
        subtitle=line(note) if note else None,
        subtitle_align="right",
        border_style=QUIET,
        height=height,
    )


def beside(*parts: RenderableType) -> Table:
    grid = Table.grid(expand=True)
    for _ in parts:
        grid.add_column(ratio=1)
    grid.add_row(*parts)
    return grid


def facts(pairs: Iterable[tuple[str, str | Text]]) -> Table:
    """Labels and their values, without those that have none. Long values wrap."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style=QUIET, no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in pairs:
        if value:
            grid.add_row(Text(label), Text.assemble(value))
    return grid


def colour_of(trouble: Trouble) -> str:
    return BAD if trouble.severe else WARNING


def headline(trouble: Trouble) -> Text:
    subject = Text(trouble.subject, "bold")
    subject.truncate(32, overflow="ellipsis")
    return line(("▲ ", colour_of(trouble)), subject, " ", trouble.sentence)


def explained(troubles: Iterable[Trouble]) -> Table:
    """Each trouble in full, with what to do about it."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for trouble in troubles:
        told = Text.assemble((trouble.subject, "bold"), f" {trouble.sentence}\n")
        grid.add_row(Text("▲", colour_of(trouble)), told.append(trouble.advice, QUIET))
    return grid

"""Small widgets: lines, cards, gauges and tables of facts."""

import math
from collections.abc import Iterable, Iterator

from rich import box
from rich.console import RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from amqp_server.management.monitor.model import Record
from amqp_server.management.monitor.palette import BAD, GOOD, QUIET, WARNING
from amqp_server.management.monitor.trouble import Trouble

Sections = Iterator[RenderableType]  # the parts of a screen, from top to bottom


def line(*parts: str | Text | tuple[str, str]) -> Text:
    """Styled text that is cut short rather than wrapped. Nothing in it is read as markup."""
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def name_cell(name: str, record: Record) -> Text:
    """The name, followed by its vhost unless that is the default one."""
    vhost = record.text("vhost")
    return line(name, ("" if vhost in ("", "/") else f" in {vhost}", QUIET))


def fit(text: Text, width: int, right: bool = False) -> Text:
    fitted = text.copy()
    fitted.truncate(max(width, 1), overflow="ellipsis")
    fitted.align("right" if right else "left", max(width, 0))
    return fitted


def spread(left: Text, right: Text, width: int) -> Text:
    """One line with `left` and `right` at its two ends. If they don't fit, `left` is cut."""
    return line(fit(left, width - right.cell_len), right)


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


def facts(pairs: Iterable[tuple[str, str | Text]]) -> Table:
    """Labels and their values, without those that have none. Long values wrap."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style=QUIET, no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in pairs:
        if value:
            grid.add_row(Text(label), Text.assemble(value))
    return grid


def headline(trouble: Trouble) -> Text:
    subject = Text(trouble.subject, "bold")
    subject.truncate(32, overflow="ellipsis")
    return line(("▲ ", trouble.colour), subject, " ", trouble.sentence)


def explained(troubles: Iterable[Trouble]) -> Table:
    """Each trouble in full, with what to do about it."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for trouble in troubles:
        told = Text.assemble((trouble.subject, "bold"), f" {trouble.sentence}\n")
        grid.add_row(Text("▲", trouble.colour), told.append(trouble.advice, QUIET))
    return grid

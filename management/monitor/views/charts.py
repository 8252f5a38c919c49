"""The cards with a figure and its recent past, for the broker or for one queue."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from amqp_server.management.monitor import words
from amqp_server.management.monitor.model import History, rate_path
from amqp_server.management.monitor.palette import QUIET
from amqp_server.management.monitor.widgets import card, line

RATES = (
    ("Publish", "publish", "cyan"),
    ("Deliver", "deliver_get", "green"),
    ("Ack", "ack", "blue"),
    ("Confirm", "confirm", "magenta"),
)
CARD_CHROME = 3
_BLOCKS = " ▁▂▃▄▅▆▇█"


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


def beside(*parts: RenderableType) -> Table:
    grid = Table.grid(expand=True)
    for _ in parts:
        grid.add_column(ratio=1)
    grid.add_row(*parts)
    return grid


def chart(
    title: str, figure: Text, values: Sequence[float], colour: str, height: int, note: str = ""
) -> RenderableType:
    body = Group(figure, Sparkline(values, colour, height - CARD_CHROME))
    return card(title, body, height, colour, note)


def rate_charts(history: History, width: int, height: int, number: int = 4) -> RenderableType:
    charts = []
    for title, event, colour in RATES[:number]:
        values = history.series(rate_path(event))[-max(1, width // number - 4) :] or [0]
        figure = line((words.rate(values[-1]), "bold"), (" msg/s", QUIET))
        peak = f"peak {words.rate(max(values))}" if max(values) else ""
        charts.append(chart(title, figure, values, colour, height, peak))
    return beside(*charts)


def backlog_chart(history: History, prefix: str, height: int) -> RenderableType:
    ready = history.series(f"{prefix}messages_ready") or [0]
    unacked = history.series(f"{prefix}messages_unacknowledged") or [0]
    figure = line(
        *((words.count(ready[-1]), "bold"), (" ready   ", QUIET)),
        *((words.count(unacked[-1]), "bold"), (" unacked", QUIET)),
    )
    return chart("Backlog", figure, history.series(f"{prefix}messages"), "yellow", height)

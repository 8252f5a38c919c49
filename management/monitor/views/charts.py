"""The cards with a figure and its recent past, for the broker or for one queue."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from amqp_server.management.monitor import words
from amqp_server.management.monitor.model import History, rate_path
from amqp_server.management.monitor.widgets import QUIET, Sparkline, beside, card, line

RATES = (
    ("Publish", "publish", "cyan"),
    ("Deliver", "deliver_get", "green"),
    ("Ack", "ack", "blue"),
    ("Confirm", "confirm", "magenta"),
)
CARD_CHROME = 3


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

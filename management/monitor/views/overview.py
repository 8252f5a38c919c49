"""The first screen: traffic, backlog, resources and trouble, then whatever else has room."""

from rich.console import Group, RenderableType
from rich.text import Text

from amqp_server.management.monitor import words
from amqp_server.management.monitor.model import History, Record
from amqp_server.management.monitor.palette import GOOD, QUIET
from amqp_server.management.monitor.picture import Picture
from amqp_server.management.monitor.table import tabulate
from amqp_server.management.monitor.views.base import View
from amqp_server.management.monitor.views.charts import backlog_chart, beside, rate_charts
from amqp_server.management.monitor.views.nodes import resources, state_of
from amqp_server.management.monitor.views.queues import Queues
from amqp_server.management.monitor.views.unroutable import Unroutable
from amqp_server.management.monitor.widgets import Sections, card, explained, headline, line

_ALL_WELL = line(("✔ ", GOOD), "No alarms, and no trouble seen")
_TABLE_CHROME = 3


class Overview(View):
    title = "Overview"
    path_fields = ()

    def name(self, record: Record) -> str:
        return "Trouble"

    def detail(self, history: History, picture: Picture, width: int) -> Sections:
        yield card("Trouble", explained(picture.troubles) if picture.troubles else _ALL_WELL)


def dashboard(picture: Picture, width: int, height: int) -> Sections:
    chart_height = max(4, min(9, height // 5 + 1))
    middle_height = max(5, chart_height - 1)
    yield rate_charts(picture.history, width, chart_height)
    yield beside(
        backlog_chart(picture.history, "queue_totals.", middle_height),
        _resources(picture, width // 2 - 4, middle_height),
    )
    room = height - chart_height - middle_height
    if picture.is_cluster and picture.vitals.nodes:
        yield _nodes(picture)
        room -= 1
    trouble_height = 2 + max(1, min(len(picture.troubles), max(4, room // 3)))
    yield _trouble(picture, trouble_height)
    yield from _tables(picture, width - 4, room - trouble_height)


def _resources(picture: Picture, width: int, height: int) -> RenderableType:
    """The card with the resources of the node that the monitor is connected to."""
    overview, nodes = picture.vitals.overview, picture.vitals.nodes
    node = next((node for node in nodes if node.raw("name") == overview.raw("node")), None)
    lines = resources(node, width) if node else [line(("Needs the monitoring tag", QUIET))]
    totals = " · ".join(
        words.plural(overview.number(f"object_totals.{noun}s"), noun)
        for noun in ("connection", "channel", "consumer", "queue")
    )
    return card("Resources", Group(*lines, line((totals, QUIET))), height)


def _nodes(picture: Picture) -> Text:
    lights = line(("  Nodes", QUIET))
    for node in picture.vitals.nodes:
        state = state_of(node, picture)
        mark, _, word = state.plain.partition(" ")
        lights.append(f"  {mark} {node.text('name')} {word}".removesuffix(" running"), state.style)
    return lights


def _trouble(picture: Picture, height: int) -> RenderableType:
    if not (troubles := picture.troubles):
        return card("Health", _ALL_WELL, height, GOOD)
    shown = troubles[: height - 2]
    hidden = len(troubles) - len(shown)
    note = f"{hidden} more: enter" if hidden else "enter for advice"
    return card("Trouble", Group(*map(headline, shown)), height, shown[0].colour, note)


def _rank(queue: Record) -> tuple[float, bool, str]:
    """A sort key of figures that are steady while a queue flows, so that rows don't jump about."""
    return -queue.number("messages_ready"), not queue.rate("publish"), queue.text("name")


def _tables(picture: Picture, width: int, room: int) -> Sections:
    unroutable = picture.vitals.unroutable[: max(0, min(5, (room - 8) // 2))]
    lower_height = len(unroutable) + _TABLE_CHROME if unroutable else 0
    if (rows := room - lower_height - _TABLE_CHROME) > 0:
        queues = sorted(picture.fullest, key=_rank)
        lines = tabulate(Queues.columns, queues[:rows], picture, width)
        body = Group(*lines) if queues else Text(Queues.empty, QUIET)
        yield card("Fullest queues", body, rows + _TABLE_CHROME)
    if unroutable:
        lines = tabulate(Unroutable.columns, unroutable, picture, width)
        yield card("Latest unroutable publishes", Group(*lines))

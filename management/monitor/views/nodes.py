"""Nodes and their resources."""

from dataclasses import replace

from rich.console import Group
from rich.text import Text

from amqp_server.management.monitor import words
from amqp_server.management.monitor.model import History, Record
from amqp_server.management.monitor.palette import BAD, GOOD, QUIET, WARNING
from amqp_server.management.monitor.picture import Picture
from amqp_server.management.monitor.table import Column, number_column, text_column
from amqp_server.management.monitor.views.base import View
from amqp_server.management.monitor.views.charts import chart
from amqp_server.management.monitor.widgets import Sections, card, facts, fit, gauge, line

_FIGURE_WIDTH = 20


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0


def _memory_share(node: Record) -> float:
    return _share(node.number("mem_used"), node.number("mem_limit"))


def _sync(node: Record) -> str:
    return "-" if node.raw("sync_ms") is None else f"{node.number('sync_ms'):.1f} ms"


def resources(node: Record, width: int) -> list[Text]:
    """Memory, disk and sync time. A gauge is full when its alarm goes off."""

    def meter(label: str, share: float, figure: str, note: str) -> Text:
        bar = gauge(share, max(3, width - _FIGURE_WIDTH - 8))
        return line(
            (f"{label:7}", QUIET), bar, " ", fit(line(figure, (note, QUIET)), _FIGURE_WIDTH)
        )

    used, limit, free = (words.size(node.number(f)) for f in ("mem_used", "mem_limit", "disk_free"))
    # How much of the room above the free-space limit the broker's own data has taken.
    data = node.number("data_bytes")
    room = max(0, node.number("disk_free") - node.number("disk_free_limit"))
    return [
        meter("Memory", _memory_share(node), used, f" of {limit}"),
        meter("Disk", _share(data, data + room) if room else 1, free, " free"),
        line(
            ("Sync   ", QUIET), _sync(node), (f" · {words.size(data)} stored" * bool(data), QUIET)
        ),
    ]


def state_of(node: Record, _: Picture) -> Text:
    if not node.raw("running"):
        return Text("○ down", BAD)
    if node.raw("mem_alarm") or node.raw("disk_free_alarm"):
        return Text("▲ mem alarm" if node.raw("mem_alarm") else "▲ disk alarm", BAD)
    if node.raw("disk_trouble"):
        return Text("▲ slow disk", BAD)
    if node.raw("uptime") is None:
        return Text("▲ no answer", BAD)
    return Text("◐ drained", WARNING) if node.raw("being_drained") else Text("● running", GOOD)


def _uptime(uptime_ms: float) -> str:
    return words.duration(uptime_ms / 1000)


class Nodes(View):
    title = "Nodes"
    resource = "nodes"
    path_fields = ("name",)
    searched = ("name",)
    columns = (
        text_column("NODE", 18, "name", grows=True),
        Column("STATE", 12, state_of, "running"),
        replace(number_column("LEADS", "queues_led", 2), cluster_only=True),
        number_column("UPTIME", "uptime", 1, _uptime),
        number_column("MEMORY", "mem_used", 0, words.size, width=9),
        Column("OF LIMIT", 8, lambda node, _: gauge(_memory_share(node), 8), spare=3),
        number_column("DISK FREE", "disk_free", 0, words.size),
        number_column("STORED", "data_bytes", 4, words.size, width=10),
        Column("SYNC", 8, lambda node, _: _sync(node), "sync_ms", 2, numeric=True),
    )

    def detail(self, history: History, picture: Picture, width: int) -> Sections:
        node = history[-1]
        pairs: list[tuple[str, str | Text]] = [
            ("State", state_of(node, picture)),
            ("Uptime", _uptime(node.number("uptime"))),
            ("Data directory", node.text("data_dir")),
            ("Disk alarm", f"below {words.size(node.number('disk_free_limit'))} free"),
        ]
        yield card("Node", facts(pairs))
        yield card("Resources", Group(*resources(node, width - 4)))
        used = history.series("mem_used")
        yield chart("Memory", line((words.size(used[-1]), "bold")), used, GOOD, 7)

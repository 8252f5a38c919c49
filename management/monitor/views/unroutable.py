"""The latest publishes that reached no queue, and who sent them."""

from rich.text import Text

from amqp_server.management.monitor import words
from amqp_server.management.monitor.model import History, Record
from amqp_server.management.monitor.palette import ACCENT, WARNING
from amqp_server.management.monitor.picture import Picture
from amqp_server.management.monitor.table import Column, text_column
from amqp_server.management.monitor.views.base import View
from amqp_server.management.monitor.widgets import Sections, card, facts, name_cell


def _age(publish: Record, picture: Picture) -> str:
    return words.duration(picture.vitals.age_s(publish.number("time_ms")))


def _exchange(publish: Record, _: Picture) -> Text:
    return name_cell(words.exchange_name(publish, "exchange"), publish)


def _fate(publish: Record, _: Picture) -> Text:
    return Text("returned") if publish.raw("returned") else Text("dropped", WARNING)


class Unroutable(View):
    title = "Unroutable"
    resource = "unroutable"
    path_fields = ()
    empty = "No unroutable publishes since the broker started."
    sort = "time_ms"
    descending = True
    searched = ("exchange", "routing_key", "sender")
    columns = (
        Column("AGO", 6, _age, "time_ms", numeric=True),
        Column("EXCHANGE", 10, _exchange, "exchange", grows=True),
        Column(
            "KEY", 16, lambda p, _: Text(p.text("routing_key"), ACCENT), "routing_key", grows=True
        ),
        Column("FATE", 8, _fate, "returned", 1),
        text_column("SENDER", 26, "sender", grows=True),
    )

    def name(self, record: Record) -> str:
        return record.text("routing_key")

    def detail(self, history: History, picture: Picture, width: int) -> Sections:
        publish = history[-1]
        pairs: list[tuple[str, str | Text]] = [
            ("Time", words.moment(publish.number("time_ms"))),
            ("Exchange", _exchange(publish, picture)),
            ("Routing key", publish.text("routing_key")),
            ("Sender", publish.text("sender")),
            ("Fate", _fate(publish, picture)),
        ]
        yield card("Unroutable publish", facts(pairs))

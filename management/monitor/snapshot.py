"""Queues and subscriptions as plain text, with every row and nothing cut short."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from amqp_server.management.client import ApiClient
from amqp_server.management.monitor.model import Record, Suspects, Vitals
from amqp_server.management.monitor.picture import Picture
from amqp_server.management.monitor.queries import QUEUE_FIELDS, fetch_all
from amqp_server.management.monitor.table import Column, applicable
from amqp_server.management.monitor.trouble import Detector, broker_trouble
from amqp_server.management.monitor.views.queues import Queues
from amqp_server.management.monitor.views.subscriptions import Subscriptions
from amqp_server.management.monitor.widgets import line

# Most trouble takes more than one reading to see, and the rest would make the lines long.
_LEFT_OUT = ("TROUBLE", "ACK/s", "REDELIV/s", "TYPE")


def snapshot(api: ApiClient, vitals: Vitals) -> Iterator[str]:
    picture = Picture()
    picture.see_vitals(vitals)
    queues = list(map(Record, api.get("/api/queues", columns=",".join(QUEUE_FIELDS))))
    columns = [each for each in applicable(Queues.columns, picture) if each.title not in _LEFT_OUT]
    yield from _section("Queues", columns, queues, picture)
    yield ""
    subscriptions = fetch_all(api, "/api/subscriptions")
    yield from _section("Subscriptions", Subscriptions.columns, subscriptions, picture)
    if troubles := broker_trouble(vitals) + Detector().examine(Suspects(queues), 0):
        yield from ("", f"Trouble: {len(troubles):,}")
        yield from (f"{each.subject} {each.sentence}. {each.advice}" for each in troubles)


def _section(
    title: str, columns: Sequence[Column], records: list[Record], picture: Picture
) -> Iterator[str]:
    yield f"{title}: {len(records):,}"
    rows = [[line(c.cell(record, picture)).plain or "-" for c in columns] for record in records]
    if rows:
        rows.insert(0, [column.title for column in columns])
        widths = [max(map(cell_len, cells)) for cells in zip(*rows, strict=True)]
        for row in rows:
            yield "  ".join(map(_pad, row, widths, columns)).rstrip()


def _pad(cell: str, width: int, column: Column) -> str:
    padding = " " * (width - cell_len(cell))
    return padding + cell if column.numeric else cell + padding

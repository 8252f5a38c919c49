"""Connections, each with its channels and their consumers as a tree."""

from rich.text import Text

from amqp_server.management.client import ApiClient, api_path
from amqp_server.management.monitor import words
from amqp_server.management.monitor.model import History, Record
from amqp_server.management.monitor.palette import ACCENT, GOOD, QUIET, WARNING
from amqp_server.management.monitor.picture import Picture
from amqp_server.management.monitor.queries import is_full, optional
from amqp_server.management.monitor.table import Column, number_column, text_column
from amqp_server.management.monitor.views.base import Action, Branch, TreeView, more, tree_card
from amqp_server.management.monitor.widgets import Sections, card, facts, line, name_cell

_GIVEN_NAME = "client_properties.connection_name"
_RATES = (("publish", "publish"), ("deliver", "deliver_get"), ("ack", "ack"))


def consumer_load(consumer: Record) -> Text:
    if consumer.raw("ack_required") is False:
        return Text("auto-ack", QUIET)
    limit = consumer.number("prefetch_count")
    load = f"prefetch {words.count(limit) if limit else 'unlimited'}"
    if consumer.raw("messages_unacknowledged") is not None:
        load += f", unacked {words.count(consumer.number('messages_unacknowledged'))}"
    return Text(f"{load} (full)", WARNING) if is_full(consumer) else Text(load)


def _consumer(consumer: Record) -> Branch:
    tag = f"  {consumer.text('consumer_tag')}", QUIET
    queue = consumer.text("queue.name"), ACCENT
    return Branch(line(("consumes ", QUIET), queue, "  ", consumer_load(consumer), tag))


def _channel(channel: Record) -> Branch:
    notes = [f"{name} {words.rate(channel.rate(e))}/s" for name, e in _RATES if channel.rate(e)]
    if unacked := channel.number("messages_unacknowledged"):
        notes.append(f"unacked {words.count(unacked)}")
    notes += [mode for mode in ("confirm", "transactional") if channel.raw(mode)]
    label = line(f"channel {channel.text('number')}  ", (" · ".join(notes), QUIET))
    consumers = [_consumer(consumer) for consumer in channel.records("consumer_details")]
    return Branch(label, consumers + more(channel.number("hidden"), "consumer"))


def _peer(connection: Record) -> str:
    return f"{connection.text('peer_host')}:{connection.text('peer_port')}"


def _name(connection: Record, _: Picture) -> Text:
    given = connection.text(_GIVEN_NAME)
    name = line((given, "bold"), " " if given else "", _peer(connection))
    return line(name, name_cell("", connection))


def _state(connection: Record, _: Picture) -> Text:
    state = connection.text("state")
    return Text(state, GOOD if state == "running" else WARNING)


def _byte_rate(title: str, counter: str) -> Column:
    return number_column(title, f"{counter}_details.rate", 2, words.size, width=9)


class Connections(TreeView):
    title = "Connections"
    short_title = "Conns"
    resource = "connections"
    path_fields = ("name",)
    empty = "No client is connected."
    verbs = (("c", "close"),)
    columns = (
        Column("CONNECTION", 28, _name, "name", grows=True),
        text_column("USER", 9, "user", 1),
        Column("STATE", 8, _state, "state"),
        number_column("CHANS", "channels", 1, width=6),
        _byte_rate("IN/s", "recv_oct"),
        _byte_rate("OUT/s", "send_oct"),
        text_column("CLIENT", 26, "client_properties.product", 3),
    )

    def name(self, record: Record) -> str:
        return f"{record.text(_GIVEN_NAME)} {_peer(record)}".lstrip()

    def fetch_branches(self, api: ApiClient, record: Record, limit: int) -> None:
        channels = optional(api, f"{self.path(record)}/channels") or []
        record.fields |= {"channel_details": channels[:limit], "hidden": len(channels) - limit}
        for channel in record.records("channel_details"):
            if channel.number("consumer_count"):
                detail = Record(optional(api, api_path("channels", channel.raw("name"))))
                consumers = detail.raw("consumer_details") or []
                channel.fields["consumer_details"] = consumers[:limit]
                channel.fields["hidden"] = len(consumers) - limit

    def branches(self, record: Record) -> list[Branch]:
        shown = [_channel(channel) for channel in record.records("channel_details")]
        return shown + more(record.number("hidden"), "channel")

    def detail(self, history: History, picture: Picture, width: int) -> Sections:
        connection = history[-1]
        client = (connection.text(f"client_properties.{key}") for key in ("product", "version"))
        traffic = (words.size(connection.number(counter)) for counter in ("recv_oct", "send_oct"))
        heartbeat_s = connection.number("timeout")
        pairs: list[tuple[str, str | Text]] = [
            ("State", _state(connection, picture)),
            ("Address", connection.text("name")),
            ("User", connection.label("user")),
            ("Client", " ".join(client).strip()),
            ("Connected", words.moment(connection.number("connected_at"))),
            ("Heartbeat", words.duration(heartbeat_s) if heartbeat_s else "off"),
            ("TLS", "yes" if connection.raw("ssl") else "no"),
            ("Traffic", "{} in, {} out".format(*traffic)),
        ]
        yield card("Connection", facts(pairs))
        yield tree_card("Channels and consumers", self.branches(connection))

    def action(self, verb: str, record: Record) -> Action:
        consequence = "Its unacknowledged messages are requeued, and its exclusive queues deleted."
        subject = f"connection {self.name(record)}"
        return Action(verb, "Closed", subject, consequence, self.path(record))

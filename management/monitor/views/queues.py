"""Queues, and everything about one of them."""

from rich.console import Group, RenderableType
from rich.text import Text

from amqp_server.management.client import ApiClient
from amqp_server.management.monitor import words
from amqp_server.management.monitor.model import History, Record, drain_time_s
from amqp_server.management.monitor.palette import BAD, GOOD, QUIET, WARNING
from amqp_server.management.monitor.picture import Picture
from amqp_server.management.monitor.queries import QUEUE_FIELDS, optional
from amqp_server.management.monitor.table import Column, number_column, rate_column, text_column
from amqp_server.management.monitor.views.base import BRANCHES_IN_DETAIL, Action, View
from amqp_server.management.monitor.views.charts import backlog_chart, beside, rate_charts
from amqp_server.management.monitor.views.connections import consumer_load
from amqp_server.management.monitor.views.exchanges import binding_key
from amqp_server.management.monitor.views.messages import fetch_messages, message_cards
from amqp_server.management.monitor.widgets import Sections, card, explained, facts, line, name_cell
from amqp_server.management.text import printable

_NOTHING = Text("-", QUIET)


def _name(queue: Record, picture: Picture) -> Text:
    troubles = picture.troubles_of(queue)
    mark = ("▲ ", troubles[0].colour) if troubles else ""
    return line(mark, name_cell(queue.text("name"), queue))


def _trouble(queue: Record, picture: Picture) -> Text:
    troubles = picture.troubles_of(queue)
    return Text(troubles[0].tag, troubles[0].colour) if troubles else Text()


def _oldest(queue: Record, _: Picture) -> str | Text:
    age_ms = queue.raw("oldest_message_age_ms")
    return _NOTHING if age_ms is None else words.duration(age_ms / 1000)


def _drain(queue: Record, _: Picture) -> str | Text:
    if not queue.number("messages_ready"):
        return _NOTHING
    seconds = drain_time_s(queue)
    return "never" if seconds is None else words.duration(seconds)


def _progress(queue: Record, mirror: Record) -> str:
    """How far a mirror has synced. It is an estimate, because the queue keeps changing."""
    share = mirror.number("copied_bytes") / max(1, queue.number("message_bytes"))
    return f"{min(share, 0.99):.0%}"


def _leader(queue: Record, _: Picture) -> Text:
    if not queue.has_figures:
        return Text(f"{queue.text('node')} {queue.text('state')}", BAD)
    mirrors = len(queue.raw("synchronised_slave_nodes") or [])
    colour = WARNING if queue.raw("copies_missing") else GOOD
    count = f" +{mirrors}" if mirrors or queue.raw("copies_missing") else ""
    syncing = "".join(f" ↻{_progress(queue, each)}" for each in queue.records("syncing"))
    return line(queue.text("node"), (count + syncing, colour))


def _mirrors(queue: Record) -> list[tuple[str, str | Text]]:
    level = [f"{printable(name)} in sync" for name in queue.raw("synchronised_slave_nodes") or []]
    syncing = [
        f"{each.text('node')} syncing, {words.size(each.number('copied_bytes'))} copied"
        for each in queue.records("syncing")
    ]
    return [("Mirrors", ", ".join(level + syncing))] if level or syncing else []


def _durable(queue: Record, _: Picture) -> str | Text:
    return "yes" if queue.raw("durable") else Text("no", QUIET)


class Queues(View):
    title = "Queues"
    resource = "queues"
    empty = "No queues yet. They appear here as clients declare them."
    fields = QUEUE_FIELDS
    verbs = (("p", "purge"), ("d", "delete"))
    columns = (
        Column("QUEUE", 22, _name, "name", grows=True),
        Column("NODE", 12, _leader, "node", 2, grows=True, cluster_only=True),
        number_column("READY", "messages_ready"),
        number_column("UNACK", "messages_unacknowledged", 1, width=6),
        number_column("CONS", "consumers", 1, width=5),
        rate_column("IN/s", "publish", 2),
        rate_column("OUT/s", "deliver_get", 2),
        rate_column("ACK/s", "ack", 7),
        rate_column("REDELIV/s", "redeliver", 9),
        Column("OLDEST", 7, _oldest, "oldest_message_age_ms", 3, numeric=True),
        Column("DRAIN", 6, _drain, spare=3, numeric=True),
        Column("DUR", 3, _durable, "durable", 4),
        text_column("TYPE", 8, "type", 8),
        text_column("POLICY", 7, "policy", 5, grows=True),
        Column("TROUBLE", 11, _trouble, spare=6),
    )

    def fetch_detail(self, api: ApiClient, record: Record) -> Record:
        queue = super().fetch_detail(api, record)
        queue.fields["bindings"] = optional(api, f"{self.path(record)}/bindings")
        fetch_messages(api, self.path(record), queue)
        return queue

    def detail(self, history: History, picture: Picture, width: int) -> Sections:
        queue = history[-1]
        if troubles := picture.troubles_of(queue):
            yield card("Trouble", explained(troubles), colour=troubles[0].colour)
        yield rate_charts(history, width, 5, number=3)
        yield beside(backlog_chart(history, "", 6), card("Waiting", _waiting(queue, picture), 6))
        yield card("Settings", _settings(queue))
        yield _listed("Consumers", [_consumer(c) for c in queue.records("consumer_details")])
        bindings = [each for each in queue.records("bindings") if each.raw("source")]
        yield _listed("Bindings", [_source(each) for each in bindings])
        yield from message_cards(queue)

    def action(self, verb: str, record: Record) -> Action:
        subject, path = f"queue {record.label()}", self.path(record)
        delayed = record.number("messages_delayed")
        also = f" and {words.count(delayed)} delayed" if delayed else ""
        if verb == "purge":
            lost = words.plural(record.number("messages_ready"), "ready message") + also
            return Action(verb, "Purged", subject, f"{lost} will be lost.", f"{path}/contents")
        lost = words.plural(record.number("messages"), "message")
        lost = lost if record.has_figures else "All that it holds"
        cancelled = words.plural(record.number("consumers"), "consumer")
        consequence = f"{lost}{also} will be lost, and {cancelled} cancelled."
        return Action(verb, "Deleted", subject, consequence, path)


def _waiting(queue: Record, picture: Picture) -> RenderableType:
    pairs: list[tuple[str, str | Text]] = [
        ("Oldest message", _oldest(queue, picture)),
        ("Time to drain", _drain(queue, picture)),
        ("Redelivered", f"{words.rate(queue.rate('redeliver'))}/s"),
        ("Consumers", words.count(queue.number("consumers"))),
    ]
    return facts(pairs)


def _settings(queue: Record) -> RenderableType:
    policy = queue.text("policy")
    definition = words.settings(queue, "effective_policy_definition")
    pairs: list[tuple[str, str | Text]] = [
        ("Kind", words.kind(queue, "exclusive", "auto_delete")),
        ("Arguments", words.settings(queue, "arguments")),
        ("Policy", f"{policy}: {definition}" if policy else Text("none", QUIET)),
        ("Node", queue.text("node")),
        *_mirrors(queue),
    ]
    return facts(pairs)


def _consumer(consumer: Record) -> Text:
    origin = f"  {consumer.text('channel_details.name')}", QUIET
    return line(consumer_load(consumer), "  ", consumer.text("consumer_tag"), origin)


def _source(binding: Record) -> Text:
    return line(binding.text("source"), (" by ", QUIET), binding_key(binding))


def _listed(title: str, lines: list[Text]) -> RenderableType:
    note = f"first {BRANCHES_IN_DETAIL} of {len(lines):,}" if lines[BRANCHES_IN_DETAIL:] else ""
    return card(title, Group(*lines[:BRANCHES_IN_DETAIL] or [Text("none", QUIET)]), note=note)

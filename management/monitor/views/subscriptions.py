"""Durable subscriptions: whether each is active, and how many messages wait for it."""

from rich.text import Text

from amqp_server.management.monitor import words
from amqp_server.management.monitor.model import History, Record
from amqp_server.management.monitor.palette import ACCENT, GOOD, QUIET, WARNING
from amqp_server.management.monitor.picture import Picture
from amqp_server.management.monitor.table import Column, number_column, text_column
from amqp_server.management.monitor.views.base import Action, View
from amqp_server.management.monitor.views.charts import chart
from amqp_server.management.monitor.widgets import Sections, card, facts, line, name_cell


def _client(subscription: Record, _: Picture) -> str | Text:
    return subscription.text("client_id") or Text("-", QUIET)


def _topic(subscription: Record, _: Picture) -> Text:
    others = len(subscription.records("topics")) - 1
    return line((subscription.text("topic"), ACCENT), (f" +{others}" if others > 0 else "", QUIET))


def _state(subscription: Record, _: Picture) -> Text:
    active = subscription.raw("state") == "active"
    return Text("● active", GOOD) if active else Text("○ offline", WARNING)


def _since(subscription: Record, picture: Picture) -> str:
    since_ms = subscription.number("since_ms")
    return words.duration(picture.vitals.age_s(since_ms)) if since_ms else "-"


class Subscriptions(View):
    title = "Subscriptions"
    short_title = "Subs"
    resource = "subscriptions"
    path_fields = ("vhost", "queue")
    empty = "No subscriptions yet. A durable queue bound to a topic exchange is one."
    sort = "client_id"
    searched = ("queue", "topic", "state")
    verbs = (("d", "delete"),)
    columns = (
        Column("CLIENT ID", 10, _client, "client_id", grows=True),
        Column("NAME", 10, lambda s, _: name_cell(s.text("name"), s), "name", grows=True),
        text_column("EXCHANGE", 14, "exchange", 3, grows=True),
        Column("TOPIC", 10, _topic, "topic", grows=True),
        Column("STATE", 9, _state, "state"),
        Column("FOR", 6, _since, "since_ms", 1, numeric=True),
        number_column("PENDING", "messages_pending"),
        number_column("RECEIVED", "messages_received", 2),
        number_column("ACKED", "messages_acknowledged", 2),
    )

    def name(self, record: Record) -> str:
        return record.label("queue")

    def detail(self, history: History, picture: Picture, width: int) -> Sections:
        subscription = history[-1]
        since = f" for {_since(subscription, picture)}, since "
        since += words.moment(subscription.number("since_ms"))
        topics = [
            ("Topic", line((topic.text("topic"), ACCENT), f" on {topic.text('exchange')}"))
            for topic in subscription.records("topics")
        ]
        pairs: list[tuple[str, str | Text]] = [
            ("State", line(_state(subscription, picture), since)),
            ("Client id", subscription.text("client_id") or "none: a queue bound by its client"),
            ("Name", subscription.text("name")),
            ("Queue", subscription.label("queue")),
            *topics,
            ("Consumers", words.count(subscription.number("consumers"))),
            ("Received", words.count(subscription.number("messages_received"))),
            ("Acknowledged", words.count(subscription.number("messages_acknowledged"))),
        ]
        yield card("Subscription", facts(pairs))
        pending = history.series("messages_pending")
        yield chart("Pending", line((words.count(pending[-1]), "bold")), pending, WARNING, 7)

    def action(self, verb: str, record: Record) -> Action:
        lost = words.plural(record.number("messages_pending"), "pending message")
        subject = f"subscription {self.name(record)}"
        consequence = f"{lost} will be lost, and no more will be kept."
        return Action(verb, "Deleted", subject, consequence, self.path(record))

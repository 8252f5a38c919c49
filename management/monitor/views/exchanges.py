"""Exchanges, each with its bindings as a tree."""

from rich.text import Text

from amqp_server.management.client import ApiClient, api_path
from amqp_server.management.monitor import words
from amqp_server.management.monitor.model import History, Record
from amqp_server.management.monitor.palette import ACCENT, QUIET
from amqp_server.management.monitor.picture import Picture
from amqp_server.management.monitor.queries import optional
from amqp_server.management.monitor.table import Column, rate_column, text_column
from amqp_server.management.monitor.views.base import Action, Branch, TreeView, more, tree_card
from amqp_server.management.monitor.widgets import Sections, card, facts, line, name_cell


def binding_key(binding: Record) -> Text:
    key = binding.text("routing_key") or words.settings(binding, "arguments")
    return Text(key, ACCENT) if key else Text("(no key)", QUIET)


def _branch(binding: Record, key_width: int) -> Branch:
    key = binding_key(binding)
    key.pad_right(max(0, key_width - key.cell_len))
    onward = " (exchange)" if binding.raw("destination_type") == "exchange" else ""
    return Branch(line(key, (" → ", QUIET), binding.text("destination"), (onward, QUIET)))


def _name(exchange: Record, _: Picture) -> Text:
    name = name_cell(words.exchange_name(exchange), exchange)
    name.stylize("bold" if exchange.raw("bindings") else "")
    return name


class Exchanges(TreeView):
    title = "Exchanges"
    resource = "exchanges"
    fields = ("name", "vhost", "type", "durable", "policy", "message_stats", "messages_delayed")
    verbs = (("d", "delete"),)
    columns = (
        Column("EXCHANGE", 24, _name, "name", grows=True),
        text_column("TYPE", 17, "type"),
        rate_column("IN/s", "publish_in"),
        rate_column("OUT/s", "publish_out", 1),
        Column("DUR", 4, lambda e, _: "yes" if e.raw("durable") else "no", "durable", 2),
        text_column("POLICY", 12, "policy", 3),
    )

    def path(self, record: Record) -> str:
        return api_path(self.resource, record.raw("vhost"), record.raw("name") or "amq.default")

    def name(self, record: Record) -> str:
        return name_cell(words.exchange_name(record), record).plain

    def fetch_branches(self, api: ApiClient, record: Record, limit: int) -> None:
        if record.raw("name"):
            bindings = optional(api, f"{self.path(record)}/bindings/source") or []
            record.fields |= {"bindings": bindings[:limit], "hidden": len(bindings) - limit}

    def branches(self, record: Record) -> list[Branch]:
        if not record.raw("name"):
            return [Branch(line(("every queue, by its name", QUIET)))]
        bindings = record.records("bindings")
        key_width = min(32, max((binding_key(b).cell_len for b in bindings), default=0))
        shown = [_branch(binding, key_width) for binding in bindings]
        return shown + more(record.number("hidden"), "binding")

    def detail(self, history: History, picture: Picture, width: int) -> Sections:
        exchange = history[-1]
        rates = (words.rate(exchange.rate(event)) for event in ("publish_in", "publish_out"))
        pairs = [
            ("Kind", words.kind(exchange, "auto_delete", "internal")),
            ("Traffic", "{}/s in, {}/s out".format(*rates)),
            ("Arguments", words.settings(exchange, "arguments")),
            ("Policy", exchange.text("policy")),
        ]
        yield card("Exchange", facts(pairs))
        yield tree_card("Bindings", self.branches(exchange))

    def action(self, verb: str, record: Record) -> Action:
        consequence = "Its bindings go with it, and publishing to it will fail."
        if delayed := record.number("messages_delayed"):
            consequence = f"{words.plural(delayed, 'delayed message')} will be lost. {consequence}"
        subject = f"exchange {self.name(record)}"
        return Action(verb, "Deleted", subject, consequence, self.path(record))

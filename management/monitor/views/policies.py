"""Policies, and the queues that each one governs."""

from rich.text import Text

from amqp_server.management.client import ApiClient, api_path
from amqp_server.management.monitor import words
from amqp_server.management.monitor.model import History, Record
from amqp_server.management.monitor.palette import ACCENT, QUIET
from amqp_server.management.monitor.picture import Picture
from amqp_server.management.monitor.queries import fetch_all
from amqp_server.management.monitor.table import Column, number_column, text_column
from amqp_server.management.monitor.views.base import (
    BRANCHES_IN_DETAIL,
    Action,
    Branch,
    View,
    more,
    tree_card,
)
from amqp_server.management.monitor.widgets import Sections, card, facts, line, name_cell


class Policies(View):
    title = "Policies"
    resource = "policies"
    empty = "No policies. A policy sets limits, expiry or dead-lettering on the queues it matches."
    searched = ("name", "pattern", "definition")
    verbs = (("d", "delete"),)
    columns = (
        Column("POLICY", 14, lambda p, _: name_cell(p.text("name"), p), "name", grows=True),
        Column("PATTERN", 14, lambda p, _: Text(p.text("pattern"), ACCENT), "pattern", grows=True),
        text_column("APPLIES TO", 11, "apply-to", 1),
        number_column("PRIO", "priority", width=5),
        Column("DEFINITION", 24, lambda p, _: words.settings(p, "definition"), grows=True),
    )

    def fetch_detail(self, api: ApiClient, record: Record) -> Record:
        policy = super().fetch_detail(api, record)
        for resource in ("queues", "exchanges"):
            found = fetch_all(api, api_path(resource, record.raw("vhost")), columns="name,policy")
            policy.fields[resource] = [
                one.fields for one in found if one.raw("policy") == record.raw("name")
            ]
        return policy

    def detail(self, history: History, picture: Picture, width: int) -> Sections:
        policy = history[-1]
        pairs = [
            ("Pattern", policy.text("pattern")),
            ("Applies to", policy.text("apply-to")),
            ("Priority", policy.text("priority")),
            ("Definition", words.settings(policy, "definition")),
        ]
        yield card("Policy", facts(pairs))
        governed = [
            (noun, one) for noun in ("queue", "exchange") for one in policy.records(f"{noun}s")
        ]
        shown = [
            Branch(line((f"{noun} ", QUIET), one.text("name")))
            for noun, one in governed[:BRANCHES_IN_DETAIL]
        ]
        yield tree_card(
            "In effect on", shown + more(len(governed) - len(shown), "object"), "nothing"
        )

    def action(self, verb: str, record: Record) -> Action:
        consequence = "Its settings stop applying to the queues and exchanges it matches."
        return Action(verb, "Deleted", f"policy {record.label()}", consequence, self.path(record))

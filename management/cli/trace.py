"""`amqp-server explain` and `amqp-server tail`: where messages would go, and where they do."""

import json
from typing import Any

import click
from rich.text import Text
from rich.tree import Tree

from amqp_server.management.cli import options
from amqp_server.management.cli.api import Api, ApiCommand, Exit, Failure, located
from amqp_server.management.cli.output import Item, counted, print_json, quoted, say, wide_console
from amqp_server.management.cli.peek import address, moment, truncate_option
from amqp_server.management.client import Refused, api_path
from amqp_server.management.payloads import payload_line
from amqp_server.management.text import printable

_DEFAULT = "amq.default"


def _text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def _title(hop: Item) -> str:
    delay = f", after a delay of {hop['delay_ms']:,} ms" if hop["delay_ms"] else ""
    return f"exchange '{hop['exchange'] or _DEFAULT}' ({hop['type']}{delay})"


def _terms(hop: Item, binding: Item) -> str:
    if hop["type"] == "headers":
        return json.dumps(binding.get("arguments", {}), ensure_ascii=False)
    if hop["type"] == "fanout":
        return "always"
    return f"'{binding.get('routing_key', binding['destination'])}'"


def _draw(hops: list[Item]) -> Tree:
    """Hops come nearest first, so each hangs under the first branch that leads to it."""
    by_name = {hop["exchange"]: hop for hop in hops}
    root = Tree(_text(_title(hops[0]), "bold"))
    trees = {hops[0]["exchange"]: root}

    def lead_to(tree: Tree, how: str, name: str) -> None:
        if name not in by_name:
            tree.add(_text(f"{how} → exchange '{name}', which doesn't exist", "red"))
        elif name in trees:
            tree.add(_text(f"{how} → exchange '{name}', which has had it already"))
        else:
            trees[name] = tree.add(_text(f"{how} → {_title(by_name[name])}"))

    for hop in hops:
        tree = trees[hop["exchange"]]
        for match in hop["matches"]:
            kind, name = match["destination_type"], match["destination"]
            if kind == "exchange":
                lead_to(tree, _terms(hop, match), name)
            else:
                tree.add(_text(f"{_terms(hop, match)} → {kind} '{name}'", "green"))
        for miss in hop["misses"]:
            target = f"{miss['destination_type']} '{miss['destination']}'"
            tree.add(_text(f"✗ {_terms(hop, miss)} to {target}: {miss['reason']}", "yellow"))
        if not hop["matches"] and not hop["misses"]:
            tree.add(_text("✗ it has no bindings", "yellow"))
        if hop["alternate"] is not None:
            lead_to(tree, "alternate", hop["alternate"])
    return root


@click.command(cls=ApiCommand)
@click.argument("exchange")
@click.argument("key")
@options.pairs_option("-H", "--header", "headers", help="A header; may be repeated.")
@options.pairs_option("-P", "--property", "properties", help="Such as message_id, for hashing.")
@options.vhost_option
@options.json_option
def explain(api: Api, exchange: str, key: str, vhost: str, as_json: bool, **content: Item) -> None:
    """Draw the route that a message would take, or say why it has none. Nothing is published.

    \b
    amqp-server explain amq.topic orders.eu.new
    amqp-server explain amq.headers '' --header format=pdf
    """
    exchange = exchange or _DEFAULT
    properties = content["properties"] | {"headers": content["headers"]}
    path = api_path("exchanges", vhost, exchange, "explain")
    what = located("exchange", exchange, vhost)
    route = api.call("POST", path, what, {"routing_key": key, "properties": properties})
    if as_json:
        print_json(route)
    else:
        wide_console().print(_draw(route["hops"]))
    if route["hops"][0]["internal"]:
        say(f"Exchange '{exchange}' is internal: a client's publish to it is refused.", err=True)
    if not route["queues"]:
        raise Failure("the message would reach no queue", Exit.UNROUTABLE)
    if not as_json:
        say(f"It would reach {counted(len(route['queues']), 'queue')}: {quoted(route['queues'])}.")


def _fate(message: Item) -> str:
    names = message["queues"] + ["(delayed)"] * message["delayed"]
    if not message["destinations"]:
        return "UNROUTABLE"
    more = message["destinations"] - len(names)
    return ", ".join(names) + (f" and {more:,} more" if more else "")


def _print_message(message: Item, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(message))
    else:
        route = f"{address(message)} → {_fate(message)}"
        say(f"{moment(message['time_ms'])}  {route}  {payload_line(message)}")


@click.command(cls=ApiCommand)
@click.argument("exchange")
@click.argument("pattern", default="#")
@options.vhost_option
@click.option("-n", "--count", type=click.IntRange(1), help="Stop after this many messages.")
@truncate_option
@click.option("--json", "as_json", is_flag=True, help="A JSON object a line, with the properties.")
def tail(
    api: Api, exchange: str, vhost: str, count: int | None, as_json: bool, **query: Any
) -> None:
    """Show what passes through EXCHANGE, live, without taking it from anyone.

    PATTERN chooses routing keys as a topic binding does, whatever the exchange's type.

    \b
    amqp-server tail amq.topic 'orders.#'
    """
    what, shown = located("exchange", exchange or _DEFAULT, vhost), 0
    path = api_path("exchanges", vhost, exchange or _DEFAULT)
    api.call("GET", path, what)
    for event in api.stream(f"{path}/tail", **query):
        if event["event"] == "started":
            say(f"Watching {what}.", err=True)
        elif event["event"] == "dropped":
            say(f"Not shown, to keep up: {counted(event['count'], 'message')}.", err=True)
        elif event["event"] == "ended":
            raise Refused(event["status"], event["reason"])
        else:
            _print_message(event, as_json)
            shown += 1
            if shown == count:
                return
    raise Failure(f"{api.url} ended the tail", Exit.UNREACHABLE)

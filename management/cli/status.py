"""`amqp-server status` and `amqp-server connection`: what the broker is doing now."""

from datetime import timedelta
from typing import Any

import click
from rich.filesize import decimal

from amqp_server.management.cli import options
from amqp_server.management.cli.api import Api, ApiCommand, ApiGroup, Exit, Failure
from amqp_server.management.cli.output import Columns, Item, counted, print_json, print_table, show
from amqp_server.management.client import api_path

_RATES = {"publish": "published", "deliver_get": "delivered", "ack": "acknowledged"}
_CONNECTION_COLUMNS: Columns = {
    "name": "name",
    "vhost": "vhost",
    "user": "user",
    "state": "state",
    "channels": "channels",
    "client": lambda item: _client(item.get("client_properties") or {}),
}
_ALARMS = {"memory": "mem_alarm", "disk": "disk_free_alarm", "a working disk": "disk_hung_alarm"}


def _client(properties: Item) -> Any:
    return properties.get("connection_name") or properties.get("product")


def _alarms(nodes: list[Item]) -> list[str]:
    return [
        f"{resource} on {node['name']}"
        for node in nodes
        for resource, field in _ALARMS.items()
        if node.get(field)
    ]


def _overview_rows(overview: Item) -> list[tuple[str, Any]]:
    totals, queued = overview["object_totals"], overview.get("queue_totals") or {}
    stats = overview.get("message_stats") or {}
    rates = {word: stats.get(f"{key}_details", {}).get("rate", 0) for key, word in _RATES.items()}
    ready, unacked = queued.get("messages_ready", 0), queued.get("messages_unacknowledged", 0)

    def count(*nouns: str) -> list[str]:
        return [counted(totals.get(f"{noun}s", 0), noun) for noun in nouns]

    if overview.get("cluster", {}).get("etcd_loss") and not totals.get("queues"):
        return []  # a node that waits to start doesn't know the totals
    return [
        ("Clients", count("connection", "channel", "consumer")),
        ("Topology", count("queue", "exchange")),
        ("Messages", f"{ready:,} ready, {unacked:,} unacknowledged"),
        ("Each second", [f"{rate:,.0f} {word}" for word, rate in rates.items()]),
    ]


def node_trouble(node: Item) -> list[str]:
    found = [node[key] for key in ("read_error", "disk_trouble", "etcd_trouble") if node.get(key)]
    if damaged := node.get("messages_damaged"):
        found.append(f"{counted(damaged, 'message')} set aside as damaged")
    return found


def _node_rows(node: Item) -> list[tuple[str, Any]]:
    if not node.get("running", True) or "uptime" not in node:
        return [("Node", f"{node['name']}, not reporting")]
    return [
        ("Node", f"{node['name']}, up {timedelta(seconds=node['uptime'] // 1000)}"),
        ("  memory", f"{decimal(node['mem_used'])} used, limit {decimal(node['mem_limit'])}"),
        ("  disk", f"{decimal(node['disk_free'])} free, limit {decimal(node['disk_free_limit'])}"),
        *(("  trouble", trouble) for trouble in node_trouble(node)),
    ]


def fail_if_down(overview: Item, down: int) -> None:
    if loss := overview.get("cluster", {}).get("etcd_loss"):
        raise Failure(loss, Exit.ALARM)
    if down:
        verb = "is" if down == 1 else "are"
        raise Failure(f"{counted(down, 'queue')} {verb} down", Exit.ALARM)
    if count := overview.get("cluster", {}).get("queues_without_quorum"):
        raise Failure(f"{counted(count, 'queue')} can't confirm for lack of copies", Exit.ALARM)


@click.command(cls=ApiCommand)
@options.json_option
def status(api: Api, as_json: bool) -> None:
    """Show the broker's health and totals. Exits with 7 on an alarm, or if a queue is down."""
    overview = api.overview()
    nodes = api.try_get(api_path("nodes"), [401, 403]) or []  # none without the `monitoring` tag
    alarms = _alarms(nodes)
    if as_json:
        print_json({"overview": overview, "nodes": nodes, "alarms": alarms})
    else:
        product = f"{overview['product_name']} {overview['product_version']}"
        print_table(
            [
                ("Broker", f"{product} at {api.url}"),
                *_overview_rows(overview),
                *(row for node in nodes for row in _node_rows(node)),
                ("Alarms", alarms or ("none" if nodes else "shown to monitoring users only")),
            ]
        )
    if alarms:
        raise Failure(f"publishers are blocked for lack of {', '.join(alarms)}", Exit.ALARM)
    fail_if_down(overview, overview.get("cluster", {}).get("queues_down", 0))


connection = ApiGroup("connection", help="List and close client connections.")


@connection.command("list")
@options.vhost_filter
@options.json_option
def list_connections(api: Api, vhost: str | None, as_json: bool) -> None:
    """Show who is connected."""
    path = api_path("vhosts", vhost, "connections") if vhost else ""
    items = api.fetch("connections", vhost, path)
    show(items, _CONNECTION_COLUMNS, as_json, "connections")


@connection.command("close")
@options.names_argument
def close_connections(api: Api, names: tuple[str, ...]) -> None:
    """Close connections. Their unacknowledged messages go back to their queues.

    \b
    amqp-server connection close '127.0.0.1:50412 -> 127.0.0.1:5672'
    """
    paths = {f"connection '{name}'": api_path("connections", name) for name in names}
    api.delete_each(paths, "Closed")

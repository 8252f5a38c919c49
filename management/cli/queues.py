"""`amqp-server queue` and `amqp-server subscription`."""

from datetime import datetime

import click

from amqp_server.management.cli import options
from amqp_server.management.cli.api import Api, ApiGroup, located
from amqp_server.management.cli.move import move, redrive
from amqp_server.management.cli.output import Columns, Item, flags, quoted, say
from amqp_server.management.cli.peek import peek_queue
from amqp_server.management.client import api_path

_QUEUE_COLUMNS: Columns = {
    "vhost": "vhost",
    "name": "name",
    "ready": "messages_ready",
    "unacked": "messages_unacknowledged",
    "delayed": lambda item: item.get("messages_delayed") or None,
    "damaged": lambda item: item.get("messages_damaged") or None,
    "trouble": "read_error",
    "consumers": "consumers",
    "flags": flags("durable", "exclusive", "auto_delete"),
    "policy": "policy",
    "node": lambda item: _place(item) if "copies_wanted" in item else None,
    "arguments": lambda item: {
        key: value
        for key, value in item["arguments"].items()
        if (key, value) != ("x-queue-type", "classic")
    },
}


def _place(queue: Item) -> str:
    mirrors = len(queue["synchronised_slave_nodes"])
    state = "" if queue["state"] == "running" else f" ({queue['state']})"
    return f"{queue['node']}{f' +{mirrors}' if mirrors else ''}{state}"


def _since(item: Item) -> str:
    since_ms = item["since_ms"]
    return f"{datetime.fromtimestamp(since_ms / 1000):%Y-%m-%d %H:%M:%S}" if since_ms else ""


_SUBSCRIPTION_COLUMNS: Columns = {
    "vhost": "vhost",
    "client id": "client_id",
    "name": "name",
    "topic": lambda item: [binding["topic"] for binding in item["topics"]],
    "state": "state",
    "since": _since,
    "pending": "messages_pending",
    "received": "messages_received",
    "acked": "messages_acknowledged",
}


@click.group(cls=ApiGroup, commands=[peek_queue, move, redrive])
def queue() -> None:
    """Manage queues; peek at, move and redrive their messages."""


queue.add_list_command("queues", _QUEUE_COLUMNS, "Show queues and how much they hold.")


@queue.command("declare")
@options.name_argument
@options.vhost_option
@click.option("--durable/--transient", default=True, show_default=True, help="Outlive a restart.")
@click.option("--auto-delete", is_flag=True, help="Delete it when its last consumer leaves.")
@options.arguments_option
def declare_queue(api: Api, name: str, vhost: str, **settings: object) -> None:
    """Create a queue, unless it exists with the same settings.

    \b
    amqp-server queue declare orders -a x-max-length=1000
    """
    api.call("PUT", api_path("queues", vhost, name), f"vhost '{vhost}'", settings)
    say(f"Declared {located('queue', name, vhost)}.")


@queue.command("purge")
@options.names_argument
@options.vhost_option
@options.yes_option
def purge_queues(api: Api, names: tuple[str, ...], vhost: str, yes: bool) -> None:
    """Drop the ready messages of queues."""
    options.confirm(f"Drop every ready message in {quoted(names)}?", yes)
    paths = {located("queue", n, vhost): api_path("queues", vhost, n, "contents") for n in names}
    api.delete_each(paths, "Purged")


@queue.command("delete")
@options.names_argument
@options.vhost_option
@click.option("--if-empty", is_flag=True, help="Refuse if any message waits in it.")
@click.option("--if-unused", is_flag=True, help="Refuse if it has consumers.")
@options.yes_option
def delete_queues(api: Api, names: tuple[str, ...], vhost: str, yes: bool, **only: bool) -> None:
    """Delete queues, with their messages."""
    options.confirm(f"Delete {quoted(names)}, and the messages there?", yes)
    paths = {located("queue", name, vhost): api_path("queues", vhost, name) for name in names}
    api.delete_each(paths, "Deleted", **only)


subscription = ApiGroup("subscription", help="List and delete durable subscriptions.")


subscription.add_list_command(
    "subscriptions",
    _SUBSCRIPTION_COLUMNS,
    "Show who is active or offline, and what waits for them.",
)


@subscription.command("delete")
@options.names_argument
@click.option("--client-id", type=options.NAME, help="Whose, if it was made with x-client-id.")
@options.vhost_option
@options.yes_option
def delete_subscriptions(
    api: Api, names: tuple[str, ...], client_id: str | None, vhost: str, yes: bool
) -> None:
    """Unsubscribe, dropping what is pending.

    Without --client-id, NAME is the subscription's queue, such as billing-1.audit.
    """
    queues = [f"{client_id}.{name}" if client_id else name for name in names]
    options.confirm(f"Unsubscribe {quoted(queues)}, and drop what is pending?", yes)
    paths = {located("subscription", q, vhost): api_path("subscriptions", vhost, q) for q in queues}
    api.delete_each(paths)

"""`amqp-server exchange` and `amqp-server binding`."""

from typing import Any

import click

from amqp_server.management.cli import options
from amqp_server.management.cli.api import Api, ApiGroup, Exit, Failure, located
from amqp_server.management.cli.output import Columns, Item, flags, say, show
from amqp_server.management.cli.peek import peek_exchange
from amqp_server.management.client import api_path

_EXCHANGE_COLUMNS: Columns = {
    "vhost": "vhost",
    "name": lambda item: item["name"] or "(default)",
    "type": "type",
    "delayed": "messages_delayed",
    "damaged": lambda item: item.get("messages_damaged") or None,
    "flags": flags("durable", "internal", "auto_delete"),
    "policy": "policy",
    "arguments": "arguments",
}
_BINDING_COLUMNS: Columns = {
    "vhost": "vhost",
    "source": "source",
    "key": "routing_key",
    "to": "destination_type",
    "destination": "destination",
    "arguments": "arguments",
}


exchange = ApiGroup("exchange", [peek_exchange], help="List, declare and delete exchanges.")


exchange.add_list_command("exchanges", _EXCHANGE_COLUMNS, "Show exchanges.")


@exchange.command("declare")
@options.name_argument
@click.option(
    "-t",
    "--type",
    default="direct",
    show_default=True,
    help="direct, fanout, topic, headers or a type that begins with x-.",
)
@options.vhost_option
@click.option("--durable/--transient", default=True, show_default=True, help="Outlive a restart.")
@click.option("--auto-delete", is_flag=True, help="Delete it when its last binding goes.")
@click.option("--internal", is_flag=True, help="Take messages from other exchanges only.")
@options.arguments_option
def declare_exchange(api: Api, name: str, vhost: str, **settings: object) -> None:
    """Create an exchange, unless it exists with the same settings."""
    api.call("PUT", api_path("exchanges", vhost, name), f"vhost '{vhost}'", settings)
    say(f"Declared {located('exchange', name, vhost)}.")


@exchange.command("delete")
@options.names_argument
@options.vhost_option
@click.option("--if-unused", is_flag=True, help="Refuse if it has bindings.")
def delete_exchanges(api: Api, names: tuple[str, ...], vhost: str, if_unused: bool) -> None:
    """Delete exchanges, with their bindings."""
    paths = {located("exchange", name, vhost): api_path("exchanges", vhost, name) for name in names}
    api.delete_each(paths, if_unused=if_unused)


binding = ApiGroup("binding", help="List, declare and delete bindings.")


@binding.command("list")
@options.vhost_filter
@options.json_option
def list_bindings(api: Api, vhost: str | None, as_json: bool) -> None:
    """Show bindings, except each queue's own to the default exchange."""
    bindings = [item for item in api.fetch("bindings", vhost) if item["source"]]
    show(bindings, _BINDING_COLUMNS, as_json, "bindings")


class _Ends:
    """An exchange, and the queue or exchange that it feeds."""

    def __init__(self, vhost: str, source: str, destination: str, to_exchange: bool) -> None:
        kind = "exchange" if to_exchange else "queue"
        self.parts = ("bindings", vhost, "e", source, kind[0], destination)
        self.text = f"from '{source}' to {located(kind, destination, vhost)}"
        self.either = f"exchange '{source}' or no {located(kind, destination, vhost)}"


_binding_parameters = options.combined(
    click.argument("source", type=options.NAME),
    click.argument("destination", type=options.NAME),
    click.argument("key", default=""),
    click.option("--to-exchange", is_flag=True, help="DESTINATION is an exchange."),
    options.arguments_option,
    options.vhost_option,
)


@binding.command("declare")
@_binding_parameters
def declare_binding(api: Api, key: str, arguments: Item, **where: Any) -> None:
    """Route messages from the exchange SOURCE to the queue DESTINATION.

    \b
    amqp-server binding declare amq.topic audit 'orders.#'
    """
    ends = _Ends(**where)
    body = {"routing_key": key, "arguments": arguments}
    api.call("POST", api_path(*ends.parts), ends.either, body)
    say(f"Declared binding '{key}' {ends.text}.")


@binding.command("delete")
@_binding_parameters
def delete_binding(api: Api, key: str, arguments: Item, **where: Any) -> None:
    """Delete the binding that has this key and these arguments."""
    ends = _Ends(**where)
    what = f"binding '{key}' {ends.text}"
    with_key = [b for b in api.call("GET", api_path(*ends.parts), what) if b["routing_key"] == key]
    for item in with_key:
        if item["arguments"] == arguments:
            return api.delete_each({what: api_path(*ends.parts, item["properties_key"])})
    raise Failure(f"found no {what}{' with those arguments' if with_key else ''}", Exit.NOT_FOUND)

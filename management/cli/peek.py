"""`amqp-server queue peek` and `amqp-server exchange peek`."""

import json
from datetime import datetime

import click

from amqp_server.management.cli import options
from amqp_server.management.cli.api import Api, ApiCommand, located
from amqp_server.management.cli.output import Item, print_json, say
from amqp_server.management.client import api_path
from amqp_server.management.payloads import payload_lines

_STATES = ("ready", "delayed", "unacked")

truncate_option = click.option(
    "--truncate",
    type=click.IntRange(0),
    default=50_000,
    show_default=True,
    metavar="BYTES",
    help="Show this much of each body.",
)
_window_options = options.combined(
    options.vhost_option,
    click.option("-n", "--count", type=click.IntRange(1, 1000), default=10, show_default=True),
    click.option("--offset", type=click.IntRange(0), default=0, help="Skip this many."),
    truncate_option,
    options.json_option,
)


def moment(time_ms: int) -> str:
    return datetime.fromtimestamp(time_ms / 1000).isoformat(" ", "milliseconds")


def address(message: Item) -> str:
    return f"{message['exchange'] or 'amq.default'} '{message['routing_key']}'"


def _holder(holder: Item) -> str:
    how = f"consumer '{holder['consumer_tag']}'" if holder["consumer_tag"] else "basic.get"
    who = f"user '{holder['user']}' on {holder['channel']}"
    return f"held by {how} of {who} since {moment(holder['since_ms'])}"


def _print_message(state: str, message: Item, total: int) -> None:
    facts = [f"{state} {message['position'] + 1:,} of {total:,}", address(message)]
    facts.append(moment(message["time_ms"]))
    if message["redelivered"]:
        facts.append("redelivered")
    if message["due_ms"]:
        facts.append(f"{'due' if state == 'delayed' else 'expires'} {moment(message['due_ms'])}")
    say("  ".join(facts))
    if "holder" in message:
        say(f"  {_holder(message['holder'])}")
    for name, value in message["properties"].items():
        say(f"  {name}: {json.dumps(value, ensure_ascii=False)}")
    for line in payload_lines(message):
        say(f"  | {line}")
    say("")


def _show(by_state: Item, as_json: bool) -> None:
    if as_json:
        print_json(by_state)
        return
    for state, found in by_state.items():
        for message in found["messages"]:
            _print_message(state, message, found["total"])
    say(", ".join(f"{found['total']:,} {state}" for state, found in by_state.items()) + ".")


@click.command("peek", cls=ApiCommand)
@options.name_argument
@click.option("--state", type=click.Choice(_STATES), help="Only these.  [default: all three]")
@_window_options
def peek_queue(
    api: Api, name: str, vhost: str, state: str | None, as_json: bool, **window: int
) -> None:
    """Show messages, and leave them exactly as they are.

    \b
    amqp-server queue peek orders --offset 1000000 -n 3
    """
    path, what = api_path("queues", vhost, name, "peek"), located("queue", name, vhost)
    states = [state] if state else _STATES
    _show({each: api.call("GET", path, what, state=each, **window) for each in states}, as_json)


@click.command("peek", cls=ApiCommand)
@options.name_argument
@_window_options
def peek_exchange(api: Api, name: str, vhost: str, as_json: bool, **window: int) -> None:
    """Show the messages that wait in a delayed-message exchange."""
    path, what = api_path("exchanges", vhost, name, "peek"), located("exchange", name, vhost)
    _show({"delayed": api.call("GET", path, what, **window)}, as_json)

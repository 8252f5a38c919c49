"""`amqp-server queue move` and `amqp-server queue redrive`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from amqp_server.management.cli import options
from amqp_server.management.cli.api import Api, ApiCommand, Failure, located
from amqp_server.management.cli.output import Item, counted, print_json, progress, say
from amqp_server.management.client import api_path

_REASONS_SHOWN = 10

_move_options = options.combined(
    options.vhost_option,
    click.option("-n", "--limit", type=click.IntRange(1), help="Move at most this many."),
    options.pairs_option("-H", "--header", "headers", help="Only messages with this header."),
    click.option("--dry-run", is_flag=True, help="Only say what would move."),
    options.json_option,
)


def _answers(api: Api, path: str, request: Item) -> Iterator[Item]:
    while True:
        answer = api.request("POST", path, request)
        yield answer
        if not answer["cursor"]:
            return
        limit = request["limit"] and request["limit"] - sum(answer["moved"].values())
        request = request | {"cursor": answer["cursor"], "limit": limit}


def _report(moved: Counter[str], stuck: Counter[str], dry_run: bool, as_json: bool) -> None:
    if as_json:
        print_json({"moved": moved, "stuck": stuck, "dry_run": dry_run})
        return
    verb = "Would move" if dry_run else "Moved"
    for target, count in moved.items():
        say(f"{verb} {counted(count, 'message')} to queue '{target}'.")
    if not moved:
        say(f"{verb} no messages.")
    for reason, count in stuck.most_common(_REASONS_SHOWN):
        say(f"Left {counted(count, 'message')}: {reason}.", err=True)


def _run(api: Api, vhost: str, source: str, verb: str, as_json: bool, request: Item) -> None:
    queue = api.call("GET", api_path("queues", vhost, source), located("queue", source, vhost))
    total = queue["messages_ready"]
    if request["limit"] and not request["headers"]:
        total = min(total, request["limit"])
    moved: Counter[str] = Counter()
    stuck: Counter[str] = Counter()
    try:
        with progress("Counting" if request["dry_run"] else "Moving", total) as advance:
            for answer in _answers(api, api_path("queues", vhost, source, verb), request):
                moved.update(answer["moved"])
                stuck.update(answer["stuck"])
                advance(answer["examined"])
                if answer["stopped"]:
                    raise Failure(f"{answer['stopped']}; the rest stay where they were")
    except KeyboardInterrupt:
        say("Interrupted. The step under way may have moved more than is counted.", err=True)
        raise
    finally:
        _report(moved, stuck, request["dry_run"], as_json)
    if stuck:
        raise Failure(f"{counted(stuck.total(), 'message')} cannot go back")


@click.command(cls=ApiCommand)
@click.argument("source", type=options.NAME, metavar="FROM")
@click.argument("to", type=options.NAME)
@_move_options
def move(api: Api, source: str, vhost: str, as_json: bool, **request: Any) -> None:
    """Move ready messages to the end of another queue.

    \b
    amqp-server queue move orders parked --header tenant=acme --dry-run
    """
    _run(api, vhost, source, "move", as_json, request)


@click.command(cls=ApiCommand)
@options.name_argument
@_move_options
def redrive(api: Api, name: str, vhost: str, as_json: bool, **request: Any) -> None:
    """Return dead letters to the queues that they died in.

    \b
    amqp-server queue redrive orders.dead --limit 100
    """
    _run(api, vhost, name, "redrive", as_json, request)

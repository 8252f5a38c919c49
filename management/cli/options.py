"""The options, arguments and steps that many commands have in common."""

import json
import math
import sys
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import click

from amqp_server.management.cli.api import Exit, Failure, with_api
from amqp_server.management.cli.output import Columns, Item, progress, say, show
from amqp_server.management.client import ApiClient, Refused, api_path
from amqp_server.management.text import printable

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class _Name(click.ParamType[str]):
    """A name that isn't empty.

    An empty one, as from an unset shell variable, would turn an item's path into its collection's.
    """

    name = "name"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value) or self.fail("it is empty", param, ctx)


NAME = _Name()


def _value(text: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    return value


def parse_pairs(_ctx: click.Context, _param: click.Parameter, pairs: Sequence[str]) -> Item:
    """Read each `KEY=VALUE`. A value is JSON if it can be, and otherwise text."""
    table = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key and equals):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE")
        table[key] = _value(text)
    return table


def pairs_option(*names: str, help: str) -> Decorator:
    return click.option(*names, multiple=True, metavar="KEY=VALUE", callback=parse_pairs, help=help)


def combined(*parameters: Decorator) -> Decorator:
    """One decorator that gives a command all of these options and arguments, in this order."""
    return lambda command: reduce(lambda inner, add: add(inner), reversed(parameters), command)


name_argument = click.argument("name", type=NAME)
names_argument = click.argument("names", type=NAME, nargs=-1, required=True, metavar="NAME...")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Don't ask first at a terminal.")
vhost_option = click.option(
    "-V", "--vhost", type=NAME, default="/", show_default=True, help="The virtual host."
)
vhost_filter = click.option("-V", "--vhost", type=NAME, help="Only this virtual host.")
arguments_option = pairs_option("-a", "--arg", "arguments", help="An argument; may be repeated.")


def within(vhost: str | None, collection: str) -> str:
    """The path of a collection in one vhost, or in all."""
    return api_path(collection) if vhost is None else api_path(collection, vhost)


def fetch(api: ApiClient, collection: str, vhost: str | None = None, path: str = "") -> list[Item]:
    missing = f"vhost '{vhost}'" if vhost else f"list of {collection} at {api.url}"
    with progress(f"Listing {collection}"):
        items = call(api, "GET", path or within(vhost, collection), missing)
    if not isinstance(items, list):
        raise _not_an_api(api)
    return items


def add_list_command(group: click.Group, collection: str, columns: Columns, help: str) -> None:
    """Give `group` a `list` command that shows one of the API's collections as a table."""

    @group.command("list", help=help)
    @vhost_filter
    @json_option
    @with_api
    def run(api: ApiClient, vhost: str | None, as_json: bool) -> None:
        show(fetch(api, collection, vhost), columns, as_json, collection)


def fetch_overview(api: ApiClient) -> Item:
    overview = call(api, "GET", api_path("overview"), f"HTTP API at {api.url}")
    if not (isinstance(overview, dict) and "product_name" in overview):
        raise _not_an_api(api)
    return overview


def is_amqp_server(api: ApiClient) -> bool:
    return bool(fetch_overview(api)["product_name"] == "amqp-server")


def _not_an_api(api: ApiClient) -> Failure:
    return Failure(f"{api.url} is not a broker's HTTP API", Exit.UNREACHABLE)


def call(api: ApiClient, method: str, path: str, what: str, body: Any = None, **query: Any) -> Any:
    """Make a request. On a 404, fail with a message that names `what`, which the API's doesn't."""
    try:
        return api.request(method, path, body, **query)
    except Refused as error:
        if error.status == 404:
            raise Failure(f"found no {what}", Exit.NOT_FOUND) from None
        raise


def located(kind: str, name: str, vhost: str) -> str:
    return f"{kind} '{name}' in vhost '{vhost}'"


def confirm(question: str, yes: bool) -> None:
    """Ask a person before messages are destroyed. A script is not asked."""
    if not yes and sys.stdin.isatty():
        click.confirm(printable(question), abort=True, err=True)


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def delete_each(api: ApiClient, paths: dict[str, str], done: str = "Deleted", **query: Any) -> None:
    """DELETE the path of each thing described, in order, stopping at the first failure."""
    finished = []
    try:
        with progress("Working", len(paths)) as advance:
            for what, path in paths.items():
                call(api, "DELETE", path, what, **query)
                finished.append(what)
                advance(1)
    finally:
        for what in finished:
            say(f"{done} {what}.")


def conditions(**wanted: bool) -> dict[str, Any]:
    """Query parameters, such as `if-empty=true`, for the flags that are set."""
    return {name.replace("_", "-"): "true" for name, is_set in wanted.items() if is_set}


class Seconds(click.FloatRange):
    """A range of seconds that also refuses `nan`, which click would accept in any range."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        if math.isnan(seconds):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return seconds

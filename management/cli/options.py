"""The options and arguments that many commands have in common."""

import json
import math
import sys
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import click

from amqp_server.management.cli.output import Item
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


def confirm(question: str, yes: bool) -> None:
    """Ask a person before messages are destroyed. A script is not asked."""
    if not yes and sys.stdin.isatty():
        click.confirm(printable(question), abort=True, err=True)


class Seconds(click.FloatRange):
    """A range of seconds that also refuses `nan`, which click would accept in any range."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        if math.isnan(seconds):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return seconds

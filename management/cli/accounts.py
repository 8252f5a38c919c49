"""`amqp-server user` and `amqp-server vhost`, and the limits on each."""

import sys
from typing import Any

import click

from amqp_server.management.cli import options
from amqp_server.management.cli.api import Api, ApiGroup, Exit, Failure
from amqp_server.management.cli.output import Columns, Item, quoted, say, show
from amqp_server.management.client import api_path

_USER_COLUMNS: Columns = {"name": "name", "tags": "tags", "limits": "limits"}
_VHOST_COLUMNS: Columns = {
    "name": "name",
    "messages": "messages",
    "limits": "limits",
    "description": "description",
}
_NO_LIMIT = "none"

_stdin_option = click.option(
    "--password-stdin", is_flag=True, help="Read the password from stdin instead of asking."
)


def _new_password(from_stdin: bool) -> str:
    if from_stdin:
        password = sys.stdin.readline().rstrip("\r\n")
    elif sys.stdin.isatty():
        password = click.prompt("New password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        raise Failure("no terminal to ask for a password; use --password-stdin", Exit.USAGE)
    if not password:
        raise Failure("the password is empty", Exit.USAGE)
    return password


def _refuse_existing(api: Api, kind: str, name: str) -> None:
    """Fail if the user or vhost exists, because the API's PUT would overwrite it."""
    if api.try_get(api_path(f"{kind}s", name), [404]) is not None:
        raise Failure(f"{kind} '{name}' already exists")


def _find(api: Api, kind: str, name: str) -> Any:
    return api.call("GET", api_path(f"{kind}s", name), f"{kind} '{name}'")


def _check_limit(_ctx: click.Context, _param: click.Parameter, text: str | None) -> str | None:
    if text is None or text == _NO_LIMIT or text.isdecimal():
        return text
    raise click.BadParameter(f"{text!r} is not a count or '{_NO_LIMIT}'")


def _limit_option(name: str) -> options.Decorator:
    return click.option(name, metavar=f"N|{_NO_LIMIT}", callback=_check_limit)


def _set_limits(api: Api, kind: str, name: str, limits: dict[str, str | None]) -> None:
    given = {key.replace("_", "-"): text for key, text in limits.items() if text is not None}
    if not given:
        raise click.UsageError("Give a limit to set.")
    _find(api, kind, name)
    for limit, text in given.items():
        path = api_path(f"{kind}-limits", name, limit)
        if text == _NO_LIMIT:
            api.request("DELETE", path)
        else:
            api.request("PUT", path, {"value": int(text)})
        say(f"Set {limit} of {kind} '{name}' to {text}.")


def _with_limits(api: Api, kind: str) -> list[Item]:
    limits = {item[kind]: item["value"] for item in api.fetch(f"{kind}-limits")}
    items = api.fetch(f"{kind}s")
    return [item | {"limits": limits.get(item["name"], {})} for item in items]


user = ApiGroup("user", help="Manage users, their passwords, tags and limits.")


@user.command("list")
@options.json_option
def list_users(api: Api, as_json: bool) -> None:
    """Show users, without their password hashes."""
    users = [{key: item[key] for key in _USER_COLUMNS} for item in _with_limits(api, "user")]
    show(users, _USER_COLUMNS, as_json, "users")


@user.command("add")
@options.name_argument
@click.option(
    "-t",
    "--tag",
    "tags",
    multiple=True,
    help="management, policymaker, monitoring or administrator; may be repeated.",
)
@_stdin_option
@click.option("--no-password", is_flag=True, help="For one who logs in by client certificate.")
def add_user(
    api: Api, name: str, tags: tuple[str, ...], password_stdin: bool, no_password: bool
) -> None:
    """Create a user, who can do nothing until `permission set`."""
    if no_password and password_stdin:
        raise click.UsageError("Give --password-stdin or --no-password, not both.")
    _refuse_existing(api, "user", name)
    secret = {"password_hash": ""} if no_password else {"password": _new_password(password_stdin)}
    api.request("PUT", api_path("users", name), {"tags": tags, **secret})
    say(f"Added user '{name}'.")


@user.command("set-password")
@options.name_argument
@_stdin_option
def set_password(api: Api, name: str, password_stdin: bool) -> None:
    """Change a user's password."""
    body = {"tags": _find(api, "user", name)["tags"], "password": _new_password(password_stdin)}
    api.request("PUT", api_path("users", name), body)
    say(f"Changed the password of user '{name}'.")


@user.command("set-tags")
@options.name_argument
@click.argument("tags", nargs=-1, metavar="[TAG]...")
def set_tags(api: Api, name: str, tags: tuple[str, ...]) -> None:
    """Replace a user's tags, which decide what they may do in the HTTP API."""
    before = _find(api, "user", name)
    secret = {key: before[key] for key in ("password_hash", "hashing_algorithm")}
    api.request("PUT", api_path("users", name), {"tags": tags, **secret})
    say(f"Set the tags of user '{name}' to {quoted(tags) or 'none'}.")


@user.command("set-limits")
@options.name_argument
@_limit_option("--max-connections")
@_limit_option("--max-channels")
def set_user_limits(api: Api, name: str, **limits: Any) -> None:
    """Set or lift a user's limits."""
    _set_limits(api, "user", name, limits)


@user.command("delete")
@options.names_argument
def delete_users(api: Api, names: tuple[str, ...]) -> None:
    """Delete users, and close their connections."""
    api.delete_each({f"user '{name}'": api_path("users", name) for name in names})


vhost = ApiGroup("vhost", help="Manage virtual hosts and their limits.")


@vhost.command("list")
@options.json_option
def list_vhosts(api: Api, as_json: bool) -> None:
    """Show virtual hosts."""
    show(_with_limits(api, "vhost"), _VHOST_COLUMNS, as_json, "vhosts")


@vhost.command("add")
@options.name_argument
@click.option("--description", default="")
def add_vhost(api: Api, name: str, description: str) -> None:
    """Create a virtual host."""
    _refuse_existing(api, "vhost", name)
    api.request("PUT", api_path("vhosts", name), {"description": description})
    say(f"Added vhost '{name}'.")


@vhost.command("set-limits")
@options.name_argument
@_limit_option("--max-connections")
@_limit_option("--max-queues")
def set_vhost_limits(api: Api, name: str, **limits: Any) -> None:
    """Set or lift a virtual host's limits."""
    _set_limits(api, "vhost", name, limits)


@vhost.command("delete")
@options.names_argument
@options.yes_option
def delete_vhosts(api: Api, names: tuple[str, ...], yes: bool) -> None:
    """Delete virtual hosts, with everything in them."""
    options.confirm(f"Delete {quoted(names)}, and every queue and message there?", yes)
    api.delete_each({f"vhost '{name}'": api_path("vhosts", name) for name in names})

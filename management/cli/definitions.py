"""`amqp-server definitions`: everything but the messages, in RabbitMQ's export format."""

import json
import os
import tempfile
from pathlib import Path

import click

from amqp_server.broker.auth.passwords import SCRYPT
from amqp_server.management.cli import options
from amqp_server.management.cli.api import Api, ApiGroup, Failure, within
from amqp_server.management.cli.empty_values import NonEmptyPath
from amqp_server.management.cli.output import Item, print_json, progress, say
from amqp_server.management.client import Refused, api_path
from amqp_server.management.definitions.fields import parse_object
from amqp_server.wire.errors import AmqpError

_STANDARD = Path("-")
_FILE = NonEmptyPath(dir_okay=False, allow_dash=True)


def _save(path: Path, text: str) -> None:
    """Replace the file in one step. It holds password hashes, so only its owner may read it."""
    if path.exists() and not path.is_file():
        path.write_text(text)
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(0o600)
        with draft.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def _read(path: Path) -> Item:
    try:
        with click.open_file(path, "rb") as file:
            return parse_object(file.read()).values
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    except AmqpError as error:
        raise Failure(f"cannot import {path}: {error.detail}") from None


def _contents(document: Item) -> str:
    counts = [
        f"{section.replace('_', ' ')} {len(items):,}"
        for section, items in document.items()
        if isinstance(items, list) and items
    ]
    return ", ".join(counts) or "nothing"


def _missing(vhost: str | None) -> str:
    return f"vhost '{vhost}'" if vhost else ""


definitions = ApiGroup(
    "definitions",
    help="Export and import users, vhosts, permissions, policies, queues, exchanges and bindings.",
)


@definitions.command("export")
@click.argument("file", type=_FILE, default="-")
@options.vhost_filter
def export_definitions(api: Api, file: Path, vhost: str | None) -> None:
    """Write the definitions to FILE, or to stdout."""
    if vhost:  # RabbitMQ's export calls an unknown one a bad request
        api.call("GET", api_path("vhosts", vhost), _missing(vhost))
    with progress("Exporting"):
        document = api.call("GET", within(vhost, "definitions"), _missing(vhost))
    if file == _STANDARD:
        print_json(document)
        return
    try:
        _save(file, json.dumps(document, indent=2) + "\n")
    except OSError as error:
        raise Failure(f"cannot write {file}: {error.strerror}") from None
    say(f"Exported to {file}: {_contents(document)}.")


@definitions.command("import")
@click.argument("file", type=_FILE)
@click.option("-V", "--vhost", type=options.NAME, help="Where to put the export of one vhost.")
@click.option("--skip-unsupported", is_flag=True, help="Leave out what can't be honoured.")
@options.json_option
def import_definitions(
    api: Api, file: Path, vhost: str | None, skip_unsupported: bool, as_json: bool
) -> None:
    """Apply an export, from this broker or RabbitMQ: all of it, or nothing. - reads stdin."""
    document = _read(file)
    if vhost is None:  # an import into one vhost has no users
        _refuse_lockout(api, document)
    send_definitions(api, document, vhost, skip_unsupported, as_json)


def _refuse_lockout(api: Api, document: Item) -> None:
    users = document.get("users")
    is_replaced = isinstance(users, list) and any(
        isinstance(user, dict)
        and (user.get("name"), user.get("hashing_algorithm")) == (api.user, SCRYPT)
        for user in users
    )
    if is_replaced and not api.is_amqp_server():
        raise Failure(
            f"this would lock '{api.user}' out of {api.url}, which can't check an scrypt hash; "
            "nothing was imported. Take that user out of the file"
        )


def send_definitions(
    api: Api, document: Item, vhost: str | None, skip_unsupported: bool, as_json: bool
) -> list[str]:
    """Return the broker's note on each item that it skipped, which starts with the item's name."""
    path = within(vhost, "definitions")
    query = {"skip_unsupported": "true"} if skip_unsupported else {}
    try:
        with progress("Importing"):
            answer = api.call("POST", path, _missing(vhost), document, **query)
    except Refused as error:
        if not error.problems:
            raise
        for problem in error.problems:
            say(f"Cannot import: {problem}", err=True)
        hint = "" if skip_unsupported else "; --skip-unsupported imports the rest"
        raise Failure(f"nothing was imported{hint}") from None
    skipped: list[str] = (answer or {}).get("skipped", [])
    if as_json:
        print_json({"skipped": skipped})
        return skipped
    for item in skipped:
        say(f"Skipped: {item}", err=True)
    less = f", less {len(skipped):,} skipped" if skipped else ""
    say(f"Imported {_contents(document)}{less}.")
    return skipped

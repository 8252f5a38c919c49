"""Connect a command to the HTTP API, and turn failures into messages and exit codes."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any

import click

from amqp_server.client.address import BadAddress
from amqp_server.management.cli import options
from amqp_server.management.cli.empty_values import NonEmptyPath, refuse_empty
from amqp_server.management.cli.output import Columns, Item, progress, say, show
from amqp_server.management.client import DEFAULT_URL, ApiClient, Refused, Unreachable, api_path
from amqp_server.management.text import printable

URL_VARIABLE = "AMQP_SERVER_URL"


class Exit(IntEnum):
    FAILED = 1
    USAGE = 2
    UNREACHABLE = 3
    DENIED = 4
    NOT_FOUND = 5
    UNROUTABLE = 6
    ALARM = 7
    TIMED_OUT = 8
    INTERRUPTED = 130


class Failure(click.ClickException):
    """Ends the command with one line on stderr."""

    def __init__(self, message: str, code: Exit = Exit.FAILED) -> None:
        super().__init__(printable(message))
        self.exit_code = code  # type: ignore[misc]


url_option = click.option(
    "--url",
    default=DEFAULT_URL,
    envvar=URL_VARIABLE,
    callback=refuse_empty,
    metavar="URL",
    help=f"The HTTP API, as http://USER:PASSWORD@HOST:PORT.  [env: {URL_VARIABLE}]",
)
ca_option = click.option(
    "--ca-file",
    type=NonEmptyPath(dir_okay=False),
    envvar="AMQP_SERVER_CA_FILE",
    callback=refuse_empty,
    help="The CA to trust for https.  [env: AMQP_SERVER_CA_FILE]",
)


def ask_password(user: str) -> str:
    return str(click.prompt(f"Password of {printable(user)}", hide_input=True, err=True))


def within(vhost: str | None, collection: str) -> str:
    """The path of a collection in one vhost, or in all."""
    return api_path(collection) if vhost is None else api_path(collection, vhost)


def located(kind: str, name: str, vhost: str) -> str:
    return f"{kind} '{name}' in vhost '{vhost}'"


class Api(ApiClient):
    """A command's client. It asks for a password that the URL lacks, and fails with `Failure`."""

    def __init__(self, url: str, ca_file: Path | None, timeout_s: float = 30) -> None:
        try:
            super().__init__(url, timeout_s, ca_file)
        except BadAddress as error:
            raise Failure(str(error), Exit.USAGE) from None
        self.password = self.password or ask_password(self.user)

    @contextmanager
    def errors_explained(self) -> Iterator[None]:
        """Turn the errors of requests into a `Failure` with the right exit code."""
        try:
            yield
        except Unreachable as error:
            raise Failure(str(error), Exit.UNREACHABLE) from None
        except Refused as error:
            if error.status in (401, 403):
                problem = f"{self.url} refused user '{self.user}': {error}"
                raise Failure(problem, Exit.DENIED) from None
            code = Exit.NOT_FOUND if error.status == 404 else Exit.FAILED
            raise Failure(str(error), code) from None

    def call(self, method: str, path: str, what: str = "", body: Any = None, **query: Any) -> Any:
        """Make a request. On a 404, fail with a message that names `what`, as the API's doesn't.

        Without `what`, the path is one that every broker has, so it is the API that is missing.
        """
        try:
            return self.request(method, path, body, **query)
        except Refused as error:
            if error.status == 404:
                what = what or f"HTTP API at {self.url}"
                raise Failure(f"found no {what}", Exit.NOT_FOUND) from None
            raise

    def fetch(self, collection: str, vhost: str | None = None, path: str = "") -> list[Item]:
        missing = f"vhost '{vhost}'" if vhost else f"list of {collection} at {self.url}"
        with progress(f"Listing {collection}"):
            items = self.call("GET", path or within(vhost, collection), missing)
        if not isinstance(items, list):
            raise self._not_an_api()
        return items

    def overview(self) -> Item:
        overview = self.call("GET", api_path("overview"))
        if not (isinstance(overview, dict) and "product_name" in overview):
            raise self._not_an_api()
        return overview

    def is_amqp_server(self) -> bool:
        return bool(self.overview()["product_name"] == "amqp-server")

    def _not_an_api(self) -> Failure:
        return Failure(f"{self.url} is not a broker's HTTP API", Exit.UNREACHABLE)

    def delete_each(self, paths: dict[str, str], done: str = "Deleted", **only: bool) -> None:
        """DELETE the path of each thing described, in order, stopping at the first failure.

        `only` has the conditions, such as `if_empty=True`.
        """
        query = {name.replace("_", "-"): "true" for name, is_set in only.items() if is_set}
        finished = []
        try:
            with progress("Working", len(paths)) as advance:
                for what, path in paths.items():
                    self.call("DELETE", path, what, **query)
                    finished.append(what)
                    advance(1)
        finally:
            for what in finished:
                say(f"{done} {what}.")


class ApiCommand(click.Command):
    """A command with `--url` and `--ca-file`. Its function is given an `Api` in their place."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        ca_option(url_option(self))

    def invoke(self, ctx: click.Context) -> None:
        api = ctx.params["api"] = Api(ctx.params.pop("url"), ctx.params.pop("ca_file"))
        try:
            with closing(api), api.errors_explained():
                super().invoke(ctx)
        except UnicodeEncodeError:
            raise Failure("names and passwords must be UTF-8", Exit.USAGE) from None
        except KeyboardInterrupt:
            raise click.exceptions.Exit(Exit.INTERRUPTED) from None


class ApiGroup(click.Group):
    """A group whose subcommands are `ApiCommand`s."""

    command_class = ApiCommand

    def add_list_command(self, collection: str, columns: Columns, help: str) -> None:
        """Add a `list` command that shows one of the API's collections as a table."""

        @self.command("list", help=help)
        @options.vhost_filter
        @options.json_option
        def run(api: Api, vhost: str | None, as_json: bool) -> None:
            show(api.fetch(collection, vhost), columns, as_json, collection)

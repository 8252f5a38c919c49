"""Connect a command to the HTTP API, and turn failures into messages and exit codes."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any

import click

from amqp_server.client.address import BadAddress
from amqp_server.management.cli.empty_values import NonEmptyPath, refuse_empty
from amqp_server.management.client import DEFAULT_URL, ApiClient, Refused, Unreachable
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


def connect(url: str, ca_file: Path | None = None, timeout_s: float = 30) -> ApiClient:
    """A client for `url`. If that has a user and no password, ask for one."""
    try:
        api = ApiClient(url, timeout_s, ca_file)
    except BadAddress as error:
        raise Failure(str(error), Exit.USAGE) from None
    if not api.password:
        api.password = click.prompt(f"Password of {printable(api.user)}", hide_input=True, err=True)
    return api


@contextmanager
def errors_explained(api: ApiClient) -> Iterator[None]:
    """Turn the errors of requests to `api` into a `Failure` with the right exit code."""
    try:
        yield
    except Unreachable as error:
        raise Failure(str(error), Exit.UNREACHABLE) from None
    except Refused as error:
        if error.status in (401, 403):
            raise Failure(f"{api.url} refused user '{api.user}': {error}", Exit.DENIED) from None
        raise Failure(str(error), Exit.NOT_FOUND if error.status == 404 else Exit.FAILED) from None


def with_api(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `--url` and `--ca-file`, and an `ApiClient` as its first argument."""

    @url_option
    @ca_option
    @functools.wraps(command)
    def run(url: str, ca_file: Path | None, **options: Any) -> None:
        api = connect(url, ca_file)
        try:
            with closing(api), errors_explained(api):
                command(api, **options)
        except UnicodeEncodeError:
            raise Failure("names and passwords must be UTF-8", Exit.USAGE) from None
        except KeyboardInterrupt:
            raise click.exceptions.Exit(Exit.INTERRUPTED) from None

    return run

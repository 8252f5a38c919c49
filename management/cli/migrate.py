"""`amqp-server migrate`: move in from a running RabbitMQ."""

from contextlib import closing
from pathlib import Path

import click

from amqp_server.management.cli import options
from amqp_server.management.cli.amqp import find_listener, port_option
from amqp_server.management.cli.api import Api, ApiCommand, Exit, Failure, located
from amqp_server.management.cli.definitions import send_definitions
from amqp_server.management.cli.empty_values import NonEmptyPath
from amqp_server.management.cli.migrate_messages import move_queue
from amqp_server.management.cli.migration_plan import MigrationPlan
from amqp_server.management.cli.output import Item, counted, progress, say
from amqp_server.management.client import api_path

_EXPORT_TIMEOUT_S = 300


def _only(document: Item, vhost: str) -> Item:
    """The part of an export for one virtual host, with the users who have permissions there."""
    part = {
        section: [item for item in items if isinstance(item, dict) and item.get("vhost") == vhost]
        for section, items in document.items()
        if isinstance(items, list)
    }
    users = {item["user"] for item in part["permissions"] + part.get("topic_permissions", [])}
    part["users"] = [user for user in document["users"] if user["name"] in users]
    part["vhosts"] = [item for item in document["vhosts"] if item["name"] == vhost]
    if not part["vhosts"]:
        raise Failure(f"the source has no vhost '{vhost}'", Exit.NOT_FOUND)
    return part


def _require_our_broker(api: Api) -> None:
    if not api.is_amqp_server():
        raise Failure(
            f"{api.url} is not an amqp-server, and this command only moves in to one; nothing "
            "was changed. Are --from and --url the wrong way round?",
            Exit.USAGE,
        )


def _plan(api: Api, source: Item, overwrite: bool) -> Item:
    with progress("Comparing"):
        here = api.call("GET", api_path("definitions"))
    plan = MigrationPlan(source, here, api.user, overwrite)
    for note in sorted(plan.notes):
        say(note, err=True)
    if plan.has_held_back:
        say("To take the source's side in these, run this again with --overwrite.", err=True)
    return plan.document


def _imported(api: Api, queues: list[Item], skipped: list[str]) -> list[Item]:
    """A skipped queue may have a namesake here, which need not keep messages as it does."""
    here = {(queue["vhost"], queue["name"]) for queue in api.fetch("queues")}
    imported = []
    for queue in queues:
        name, vhost = queue["name"], queue["vhost"]
        what, label = located("queue", name, vhost), f"queue '{name}' in vhost '{vhost}': "
        if (vhost, name) not in here:
            say(f"Left the messages of {what}: it doesn't exist here.", err=True)
        elif any(note.startswith(label) for note in skipped):
            say(f"Left the messages of {what}: the queue of that name here differs.", err=True)
        else:
            imported.append(queue)
    return imported


def _move_messages(api: Api, old: Api, listener: tuple[str, int], queues: list[Item]) -> None:
    unfinished = 0
    for queue in queues:
        what = located("queue", queue["name"], queue["vhost"])
        try:
            move_queue(api, old, listener, queue)
        except Failure as failure:
            if failure.exit_code == Exit.UNREACHABLE:
                raise
            say(f"Not finished with {what}: {failure.message}.", err=True)
            unfinished += 1
    if unfinished:
        raise Failure(f"messages remain in {counted(unfinished, 'queue')}; run this again for them")


@click.command(cls=ApiCommand)
@click.option(
    "--from",
    "from_url",
    required=True,
    envvar="AMQP_SERVER_FROM_URL",
    metavar="URL",
    help="RabbitMQ's HTTP API, as http://USER:PASSWORD@HOST:15672.  [env: AMQP_SERVER_FROM_URL]",
)
@click.option("--from-ca-file", type=NonEmptyPath(dir_okay=False), help="Its CA.")
@port_option(help="Its AMQP port, if that is not the one that its API names.")
@options.vhost_filter
@click.option("--messages", is_flag=True, help="Also move the messages, which leave RabbitMQ.")
@click.option("--skip-unsupported", is_flag=True, help="Leave out what can't be honoured.")
@click.option("--overwrite", is_flag=True, help="Undo changes made here since an earlier run.")
@options.yes_option
def migrate(
    api: Api,
    from_url: str,
    from_ca_file: Path | None,
    amqp_port: int | None,
    vhost: str | None,
    messages: bool,
    skip_unsupported: bool,
    overwrite: bool,
    yes: bool,
) -> None:
    """Copy the definitions of a running RabbitMQ to this broker, and perhaps move its messages.

    \b
    amqp-server migrate --from http://admin@old-rabbit:15672 --messages
    """
    _require_our_broker(api)
    with closing(Api(from_url, from_ca_file, _EXPORT_TIMEOUT_S)) as old, old.errors_explained():
        if old.url == api.url:
            raise Failure("--from and --url name the same broker", Exit.USAGE)
        old.overview()
        with progress("Exporting"):
            document = old.call("GET", api_path("definitions"))
        listener = find_listener(old) if messages and not amqp_port else (old.host, amqp_port or 0)
    document = _plan(api, _only(document, vhost) if vhost else document, overwrite)
    if messages:
        queues = counted(len(document["queues"]), "queue")
        options.confirm(f"Take the messages of {queues} out of {old.url}?", yes)
    skipped = send_definitions(api, document, None, skip_unsupported, False)
    if messages:
        _move_messages(api, old, listener, _imported(api, document["queues"], skipped))

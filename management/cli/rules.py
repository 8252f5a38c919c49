"""`amqp-server permission` and `amqp-server policy`: rules that match names by pattern."""

import click

from amqp_server.broker.arguments import APPLY_TO
from amqp_server.management.cli import options
from amqp_server.management.cli.api import Api, ApiGroup, located
from amqp_server.management.cli.output import Columns, Item, say, show
from amqp_server.management.client import api_path

_PERMISSION_COLUMNS: Columns = {
    "user": "user",
    "vhost": "vhost",
    "topics of": "exchange",
    "configure": "configure",
    "write": "write",
    "read": "read",
}
_POLICY_COLUMNS: Columns = {
    "vhost": "vhost",
    "name": "name",
    "pattern": "pattern",
    "applies to": "apply-to",
    "priority": "priority",
    "definition": "definition",
}
_NOTHING = "^$"

_user_argument = click.argument("user", type=options.NAME)
_topic_option = click.option(
    "--topic",
    "exchange",
    type=options.NAME,
    metavar="EXCHANGE",
    help="The topic permission instead: the routing keys allowed on this exchange.",
)


def _permission(user: str, vhost: str, exchange: str | None) -> str:
    kind = f"topic permissions on '{exchange}'" if exchange else "permissions"
    return located(f"{kind} of user", user, vhost)


permission = ApiGroup("permission", help="Manage what each user may do in a virtual host.")


@permission.command("list")
@options.vhost_filter
@click.option("--user", type=options.NAME, help="Only this user.")
@options.json_option
def list_permissions(api: Api, vhost: str | None, user: str | None, as_json: bool) -> None:
    """Show permissions and topic permissions."""
    items = [
        item
        for item in api.fetch("permissions") + api.fetch("topic-permissions")
        if vhost in (None, item["vhost"]) and user in (None, item["user"])
    ]
    items.sort(key=lambda item: (item["user"], item["vhost"]))
    show(items, _PERMISSION_COLUMNS, as_json, "permissions")


@permission.command("set")
@_user_argument
@options.vhost_option
@click.option("--configure", metavar="REGEX", help="Names that they may declare and delete.")
@click.option("--write", metavar="REGEX", help="Names that they may publish to.")
@click.option("--read", metavar="REGEX", help="Names that they may consume from.")
@click.option("--all", "default", metavar="REGEX", help="For each of those that is not given.")
@_topic_option
def set_permission(
    api: Api,
    user: str,
    vhost: str,
    default: str | None,
    exchange: str | None,
    **given: str | None,
) -> None:
    """Replace a user's permissions. What is left out is denied.

    \b
    amqp-server permission set alice --all '.*'
    amqp-server permission set alice --topic amq.topic --write '^orders[.]' --read '.*'
    """
    if default is None and all(regex is None for regex in given.values()):
        raise click.UsageError("Give --all, or some of --configure, --write and --read.")
    if exchange and given.pop("configure") is not None:
        raise click.UsageError("A topic permission has only --write and --read.")
    body = {key: (default if regex is None else regex) or _NOTHING for key, regex in given.items()}
    path = api_path("topic-permissions" if exchange else "permissions", vhost, user)
    body |= {"exchange": exchange} if exchange else {}
    api.call("PUT", path, f"user '{user}' or no vhost '{vhost}'", body)
    say(f"Set {_permission(user, vhost, exchange)}.")


@permission.command("delete")
@_user_argument
@options.vhost_option
@_topic_option
def delete_permission(api: Api, user: str, vhost: str, exchange: str | None) -> None:
    """Shut a user out of a virtual host, or with --topic lift that restriction."""
    kind, suffix = ("topic-permissions", [exchange]) if exchange else ("permissions", [])
    api.delete_each({_permission(user, vhost, exchange): api_path(kind, vhost, user, *suffix)})


policy = ApiGroup("policy", help="Manage policies, which configure queues and exchanges by name.")


policy.add_list_command("policies", _POLICY_COLUMNS, "Show policies.")


@policy.command("set")
@options.name_argument
@click.argument("pattern")
@click.argument(
    "definition", nargs=-1, required=True, metavar="KEY=VALUE...", callback=options.parse_pairs
)
@options.vhost_option
@click.option("--apply-to", type=click.Choice(APPLY_TO), default="all", show_default=True)
@click.option("--priority", default=0, show_default=True, help="Of those that match, highest wins.")
def set_policy(api: Api, name: str, vhost: str, apply_to: str, **settings: object) -> None:
    """Create or replace a policy for the names that match PATTERN.

    \b
    amqp-server policy set short-lived '^tmp[.]' message-ttl=60000 max-length=1000
    """
    body: Item = {"apply-to": apply_to, **settings}
    api.call("PUT", api_path("policies", vhost, name), f"vhost '{vhost}'", body)
    say(f"Set {located('policy', name, vhost)}.")


@policy.command("delete")
@options.names_argument
@options.vhost_option
def delete_policies(api: Api, names: tuple[str, ...], vhost: str) -> None:
    """Delete policies."""
    api.delete_each({located("policy", n, vhost): api_path("policies", vhost, n) for n in names})

"""Parse and check single definitions, from a PUT or an import. Nothing is changed here."""

from collections.abc import Mapping
from typing import NamedTuple

from amqp_server.broker.auth.passwords import SHA256, PasswordHash, hash_password
from amqp_server.broker.auth.users import Patterns
from amqp_server.broker.broker import Broker
from amqp_server.broker.patterns.matching import Pattern, problem_with
from amqp_server.broker.policies import Policy
from amqp_server.broker.queues.types import DEFAULT_TYPE, QUEUE_TYPES
from amqp_server.broker.vhost import VirtualHost
from amqp_server.management.definitions.fields import Fields
from amqp_server.runtime.chores import Steps
from amqp_server.wire.errors import precondition_failed
from amqp_server.wire.tables import Table

_NAMES_PER_STEP = 1000


class VhostSettings(NamedTuple):
    name: str
    description: str
    tags: list[str]
    default_queue_type: str

    def apply(self, broker: Broker) -> None:
        vhost = broker.add_vhost(self.name)
        vhost.description, vhost.tags = self.description, self.tags
        vhost.default_queue_type = self.default_queue_type
        vhost.save()


def read_vhost(item: Fields, broker: Broker) -> VhostSettings:
    """A virtual host's settings. If it exists, those that are left out keep their values."""
    current = broker.vhosts.get(item.name())
    kept = ("description", "tags", "default_queue_type") if current else ()
    before = {key: getattr(current, key) for key in kept}
    item = Fields(before | item.mapping("metadata") | item.values)
    if item.flag("protected_from_deletion") or item.flag("tracing"):
        raise precondition_failed("tracing and protection from deletion are not supported")
    is_unset = item.text("default_queue_type", "") in ("", "undefined")
    queue_type = DEFAULT_TYPE if is_unset else item.choice("default_queue_type", *QUEUE_TYPES)
    return VhostSettings(item.name(), item.text("description", ""), item.words("tags"), queue_type)


def hash_plain_password(item: Fields) -> None:
    """Replace a user's `password` with its hash. This is slow, so it belongs in a thread."""
    if "password" in item:
        if "password_hash" in item:
            raise precondition_failed("give 'password' or 'password_hash', not both")
        text = item.text("password")
        hashed = hash_password(text.encode()) if text else PasswordHash()
        item.values |= {"password_hash": hashed.encoded, "hashing_algorithm": hashed.algorithm}
        del item.values["password"]


def read_password(item: Fields, broker: Broker) -> PasswordHash:
    """The password hash in `item`, or without one, that of the existing user."""
    current = broker.users.by_name.get(item.name())
    if "password_hash" in item:
        return PasswordHash(item.text("password_hash"), item.text("hashing_algorithm", SHA256))
    if current is None:
        raise precondition_failed("a new user needs 'password' or 'password_hash'")
    return current.password


def read_limits(values: Mapping[str, object], known: tuple[str, ...]) -> dict[str, int]:
    for name in values.keys() - known:
        raise precondition_failed(f"unknown limit '{name}'; there are {', '.join(known)}")
    return {name: Fields(values).number(name) for name in values}


def too_slow(pattern: str) -> Exception:
    return precondition_failed(f"the regular expression '{pattern}' takes too long")


def read_patterns(item: Fields, *rights: str) -> Patterns:
    for right in rights:
        if problem := problem_with(item.text(right)):
            raise precondition_failed(problem)
    return {right: item.text(right) for right in rights}


def trying_pattern(policy: Policy, vhost: VirtualHost) -> Steps:
    """Refuse a policy whose pattern takes too long on a name that is in use."""
    if not policy.regex.may_backtrack:
        return
    text = policy.regex.required_text
    for things in vhost.queues, vhost.exchanges:
        names = list(things)
        while names:
            for name in [each for each in names[-_NAMES_PER_STEP:] if text in each]:
                if policy.regex.search(name) is None:
                    raise too_slow(policy.pattern)
                yield None
            del names[-_NAMES_PER_STEP:]
            yield None


def is_match(regex: Pattern, name: str) -> bool:
    found = regex.search(name)
    if found is None:
        raise too_slow(regex.text)
    return found


def read_policy(item: Fields) -> Policy:
    if problem := problem_with(item.text("pattern")):
        raise precondition_failed(problem)
    return Policy(
        item.name(),
        item.text("pattern"),
        item.table("definition").values,
        item.number("priority", 0),
        item.text("apply-to", "all"),
    )


def read_exchange(item: Fields, durable_by_default: bool) -> tuple[str, bool, bool, bool, Table]:
    """What `declare_exchange` takes after the name."""
    durable, auto_delete = item.flag("durable", durable_by_default), item.flag("auto_delete")
    return item.text("type"), durable, auto_delete, item.flag("internal"), item.table()


def read_queue(item: Fields, durable_by_default: bool) -> tuple[bool, bool, Table]:
    """Whether it is durable and auto-delete, and its arguments, with any `type` among them."""
    arguments = dict(item.mapping("arguments"))
    if arguments.get("x-queue-type") == "undefined":  # as some 3.13 releases export it
        del arguments["x-queue-type"]
    if "type" in item:
        arguments.setdefault("x-queue-type", item.text("type"))
    return item.flag("durable", durable_by_default), item.flag("auto_delete"), Table.of(arguments)

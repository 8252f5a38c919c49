"""Import definitions, all or nothing.

A `Plan` checks each item against the broker and the items before it, and changes nothing. Its
steps can't fail, provided that they are applied before anything else changes the broker.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from amqp_server.broker import declaring, topology
from amqp_server.broker.auth.passwords import PasswordHash
from amqp_server.broker.auth.users import FULL_ACCESS, USER_LIMITS, VHOST_LIMITS, User, is_at_limit
from amqp_server.broker.broker import Broker
from amqp_server.broker.definitions import ExchangeDefinition, QueueDefinition, Terms
from amqp_server.broker.routing.exchange import make_router
from amqp_server.broker.session import Session
from amqp_server.broker.vhost import BUILT_IN_EXCHANGES, VirtualHost
from amqp_server.exchanges.base import RoutingError, Rule
from amqp_server.management.definitions import parse
from amqp_server.management.definitions.fields import Fields
from amqp_server.wire.errors import AmqpError, precondition_failed
from amqp_server.wire.tables import NO_ARGUMENTS, Table

Step = Callable[[], object]

_BROKER_WIDE = ("vhosts", "users", "permissions", "topic_permissions", "global_parameters")
_RABBITMQ_BOOKKEEPING = ("internal_cluster_id", "imported_definition_hash")
_CLUSTER_LABELS = ("cluster_name", "cluster_tags")


class _Needless(Exception):
    """The item is left out, and no client will miss it."""


def hash_plain_passwords(document: Fields) -> None:
    """Replace each user's `password` with its hash. This is slow; do it before making a plan.

    A user whose password is invalid is left as it is, for the plan to report.
    """
    for user in document.items("users"):
        with suppress(AmqpError):
            parse.hash_plain_password(Fields(user))


def require_definitions(document: Fields) -> None:
    if not document.values.keys() & set(_SECTIONS):
        raise precondition_failed(f"these are not definitions: expected {', '.join(_SECTIONS)}")


def _label(kind: str, item: object) -> str:
    values = item if isinstance(item, dict) else {}
    words = {"name": "", "user": "of ", "source": "from ", "destination": "to "}
    words["vhost"] = "in vhost "
    parts = [f"{word}'{values[key]}'" for key, word in words.items() if key in values]
    return " ".join([kind, *parts])


class Plan:
    """The steps of one import. With `only`, every item goes into that virtual host."""

    def __init__(self, broker: Broker, document: Fields, only: VirtualHost | None = None) -> None:
        self.problems: list[str] = []  # items that can't be honoured
        self.notes: list[str] = []  # items that needn't be
        self._broker = broker
        self._only = only
        self.steps: list[Step] = []
        # The broker as it will be after the steps so far
        self._users = set(broker.users.by_name)
        self._default_types = {name: v.default_queue_type for name, v in broker.vhosts.items()}
        self._limits = {name: vhost.limits for name, vhost in broker.vhosts.items()}
        self._queue_counts = Counter({name: len(v.queues) for name, v in broker.vhosts.items()})
        self._new_queues: set[tuple[str, str]] = set()
        self._new_exchanges: dict[tuple[str, str], ExchangeDefinition] = {}
        self._read(document)

    def apply(self) -> None:
        """Run the steps. Items with problems, and those that depend on them, are left out."""
        with self._broker.quota.waived():
            for step in self.steps:
                step()

    def _read(self, document: Fields) -> None:
        require_definitions(document)
        for name, items in document.values.items():
            if name not in _SECTIONS and isinstance(items, list) and items:
                self.problems.append(f"section '{name}': it is unknown")
        for name, (kind, read) in _SECTIONS.items():
            if self._only is None or name not in _BROKER_WIDE:
                for item in document.items(name):
                    self._add(kind, partial(read, self), item)
            elif document.items(name):
                self.notes.append(f"section '{name}': it is no part of one virtual host")

    def _add(self, kind: str, read: Callable[[Fields], Step | None], item: object) -> None:
        try:
            if step := read(Fields(item)):
                self.steps.append(step)
        except AmqpError as error:
            self.problems.append(f"{_label(kind, item)}: {error.detail}")
        except RoutingError as error:
            self.problems.append(f"{_label(kind, item)}: {error}")
        except _Needless as reason:
            self.notes.append(f"{_label(kind, item)}: {reason}")

    def _vhost_of(self, item: Fields) -> str:
        if self._only is not None:
            return self._only.name
        if item.text("vhost") not in self._default_types:
            raise precondition_failed("there is no such virtual host")
        return item.text("vhost")

    def _user_of(self, item: Fields) -> str:
        if item.text("user") not in self._users:
            raise precondition_failed("there is no such user")
        return item.text("user")

    def _session(self, vhost: str) -> Session:
        importer = User("", PasswordHash(), [], permissions={vhost: FULL_ACCESS})
        return Session(self._broker.vhosts[vhost], importer, "an import")

    def _vhost(self, item: Fields) -> Step:
        settings = parse.read_vhost(item, self._broker)
        self._default_types[settings.name] = settings.default_queue_type
        return partial(settings.apply, self._broker)

    def _user(self, item: Fields) -> Step:
        if "password" in item:
            raise precondition_failed("'password' must be text, and have no 'password_hash' too")
        name, tags, users = item.name(), item.words("tags"), self._broker.users
        password = parse.read_password(item, self._broker)
        limits = parse.read_limits(
            item.mapping("limits") | item.mapping("more_limits"), USER_LIMITS
        )
        self._users.add(name)

        def put() -> None:
            user = users.put(name, password, tags)
            user.limits = user.limits | limits
            users.save(user)

        return put

    def _permissions(self, item: Fields) -> Step:
        users, user, vhost = self._broker.users, self._user_of(item), self._vhost_of(item)
        patterns = parse.read_patterns(item, *FULL_ACCESS)
        return lambda: users.set_permissions(users.by_name[user], vhost, patterns)

    def _topic_permissions(self, item: Fields) -> Step:
        users, user, vhost = self._broker.users, self._user_of(item), self._vhost_of(item)
        exchange, patterns = item.short("exchange"), parse.read_patterns(item, "write", "read")
        return lambda: users.set_topic_permissions(users.by_name[user], vhost, exchange, patterns)

    def _global_parameter(self, item: Fields) -> None:
        if item.name() in _RABBITMQ_BOOKKEEPING or not item.values.get("value"):
            return
        if item.name() in _CLUSTER_LABELS:
            raise _Needless("it describes the cluster that was exported")
        raise precondition_failed("global parameters are not supported")

    def _parameter(self, item: Fields) -> Step:
        if item.text("component") != "vhost-limits":
            raise precondition_failed(f"'{item.text('component')}' is not supported")
        name = self._vhost_of(item)
        limits = self._limits[name] = parse.read_limits(item.mapping("value"), VHOST_LIMITS)

        def put() -> None:
            self._broker.vhosts[name].limits = limits
            self._broker.vhosts[name].save()

        return put

    def _policy(self, item: Fields) -> Step:
        vhost = self._vhost_of(item)
        policy = parse.read_policy(item, self._broker.vhosts.get(vhost))
        return lambda: self._broker.vhosts[vhost].set_policy(policy)

    def _exchange(self, item: Fields) -> Step | None:
        vhost, name = self._vhost_of(item), topology.clean_name(item.short("name"))
        if name in BUILT_IN_EXCHANGES:
            return None
        if name.startswith("amq."):
            raise _Needless("it is one of RabbitMQ's own")
        parts = parse.read_exchange(item, durable_by_default=True)
        new = ExchangeDefinition(vhost, name, *parts)
        make_router(new.type, new.arguments)
        if current := self._existing_exchange(vhost, name):
            declaring.check_same_exchange(new, current)
            return None
        if (vhost, name) in self._new_exchanges:
            raise precondition_failed("it is defined twice")
        self._new_exchanges[vhost, name] = new
        return lambda: topology.declare_exchange(self._session(vhost), name, *parts)

    def _existing_exchange(self, vhost: str, name: str) -> ExchangeDefinition | None:
        host = self._broker.vhosts.get(vhost)
        return host.exchanges[name].definition if host and name in host.exchanges else None

    def _queue(self, item: Fields) -> Step | None:
        vhost, name = self._vhost_of(item), _queue_name(item, "name")
        durable, auto_delete, arguments = parse.read_queue(item, durable_by_default=True)
        shape = self._default_types[vhost], durable, auto_delete, arguments
        new = declaring.with_final_type(QueueDefinition(vhost, name, *shape))
        if self._has_queue(vhost, name):
            current = self._session(vhost).queue(name, "configure")
            declaring.check_same_queue(new, current.definition)
            return None
        declaring.check_new_queue(new, False)
        terms = _read_terms(item)
        self._reserve_queue(vhost, name)

        def declare() -> None:
            session = self._session(vhost)
            queue = topology.declare_queue(session, name, durable, False, auto_delete, arguments)
            if terms is not None:
                queue.set_terms(terms)
                queue.save()

        return declare

    def _has_queue(self, vhost: str, name: str) -> bool:
        return vhost in self._broker.vhosts and name in self._broker.vhosts[vhost].queues

    def _reserve_queue(self, vhost: str, name: str) -> None:
        if (vhost, name) in self._new_queues:
            raise precondition_failed("it is defined twice")
        if is_at_limit(self._limits.get(vhost, {}), "max-queues", self._queue_counts[vhost]):
            raise precondition_failed("the virtual host's queue limit is reached")
        self._queue_counts[vhost] += 1
        self._new_queues.add((vhost, name))

    def _planned_exchange(self, vhost: str, name: str) -> tuple[str, Table]:
        """The type and arguments of an exchange that exists, or will after the steps so far."""
        topology.refuse_default_exchange(name)
        if found := self._existing_exchange(vhost, name) or self._new_exchanges.get((vhost, name)):
            return found.type, found.arguments
        if name not in BUILT_IN_EXCHANGES:
            raise precondition_failed(f"there is no exchange '{name}'")
        return BUILT_IN_EXCHANGES[name], NO_ARGUMENTS

    def _binding(self, item: Fields) -> Step:
        vhost, source = self._vhost_of(item), topology.clean_name(item.short("source"))
        kind = item.choice("destination_type", "queue", "exchange")
        key, arguments = item.short("routing_key", ""), item.table()
        name = topology.clean_name(item.name("destination"))
        if kind == "exchange":
            self._planned_exchange(vhost, name)
        elif self._has_queue(vhost, _queue_name(item, "destination")):
            self._session(vhost).queue(name, "write")
        elif (vhost, name) not in self._new_queues:
            raise precondition_failed(f"there is no queue '{name}'")
        trial = make_router(*self._planned_exchange(vhost, source))
        trial.bind(Rule(key.encode(), arguments.values, None, name))
        return lambda: topology.bind(self._session(vhost), source, kind, name, key, arguments)


# The sections in the order of their import, each with what an item is called and how it is read.
_SECTIONS: dict[str, tuple[str, Callable[[Plan, Fields], Step | None]]] = {
    "vhosts": ("vhost", Plan._vhost),
    "users": ("user", Plan._user),
    "permissions": ("permissions", Plan._permissions),
    "topic_permissions": ("topic permissions", Plan._topic_permissions),
    "global_parameters": ("global parameter", Plan._global_parameter),
    "parameters": ("parameter", Plan._parameter),
    "policies": ("policy", Plan._policy),
    "exchanges": ("exchange", Plan._exchange),
    "queues": ("queue", Plan._queue),
    "bindings": ("binding", Plan._binding),
}


def _queue_name(item: Fields, key: str) -> str:
    name = topology.clean_name(item.short(key))
    if not name:
        raise precondition_failed(f"'{key}' is empty")
    if name.startswith("amq."):
        raise _Needless("a server-named queue belongs to the client that declared it")
    return name


def _read_terms(queue: Fields) -> Terms | None:
    terms = Fields(queue.mapping("subscription"))
    return Terms(*map(terms.short, Terms._fields)) if terms.values else None

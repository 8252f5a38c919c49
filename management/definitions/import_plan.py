"""Import definitions, all or nothing.

A `Plan` checks each item against the broker and the items before it, and changes nothing. Its
steps can't fail, provided that nobody else makes the queues and exchanges that it is to make,
changes a policy or deletes a virtual host. A step for something that has gone since does nothing.

Clients may be served between the steps. So new queues and exchanges show all at once: under their
policies, with the bindings of those exchanges, and after users' permissions have been changed.
Then come users' first permissions, the bindings of older exchanges and the pass of the policies.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from amqp_server.broker import declaring, topology
from amqp_server.broker.auth.users import FULL_ACCESS, USER_LIMITS, VHOST_LIMITS, User, is_at_limit
from amqp_server.broker.broker import Broker
from amqp_server.broker.catalog import Postponed, run_through
from amqp_server.broker.definitions import ExchangeDefinition, QueueDefinition, Terms
from amqp_server.broker.policies import Policy, PolicyTable
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.types import QUEUE_TYPES
from amqp_server.broker.routing.destination import Binding, Destination
from amqp_server.broker.routing.exchange import Exchange, make_router
from amqp_server.broker.session import locked
from amqp_server.broker.vhost import BUILT_IN_EXCHANGES, VirtualHost
from amqp_server.exchanges.base import RoutingError, Rule
from amqp_server.management.definitions import parse
from amqp_server.management.definitions.document import item_of
from amqp_server.management.definitions.fields import Fields
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future
from amqp_server.wire.errors import AmqpError, ChannelError, not_found, precondition_failed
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


class _Host:
    """A virtual host as it will be after the steps so far."""

    def __init__(self, current: VirtualHost | None) -> None:
        self.default_queue_type = "" if current is None else current.default_queue_type
        self.limits = {} if current is None else current.limits
        self.policies = PolicyTable() if current is None else current.policy_updates.table.copy()
        self.new_policies: list[Policy] = []
        self.new_queues: set[str] = set()
        self.new_exchanges: dict[str, ExchangeDefinition] = {}
        self.hidden: dict[str, Exchange] = {}  # made, but still without some of their bindings
        self.hidden_queues: dict[str, Queue] = {}
        self.hidden_addresses: dict[bytes, Destination] = {}  # of those queues

    def show(self, vhost: VirtualHost) -> None:
        vhost.exchanges.update(self.hidden)
        vhost.queues.update(self.hidden_queues)
        vhost.routing.addressable.update(self.hidden_addresses)
        self.hidden, self.hidden_queues, self.hidden_addresses = {}, {}, {}


class Plan:
    """The steps of one import. With `only`, every item goes into that virtual host.

    With `ended`, it reserves the names of what it is to make, for `releasing` to give back.
    """

    def __init__(
        self,
        broker: Broker,
        document: Fields,
        only: VirtualHost | None = None,
        ended: Future | None = None,
    ) -> None:
        require_definitions(document)
        if only is not None and broker.vhosts.get(only.name) is not only:
            raise not_found(f"no vhost '{only.name}'")
        self.problems: list[str] = [  # items that can't be honoured
            f"section '{name}': it is unknown"
            for name, items in document.values.items()
            if name not in _SECTIONS and isinstance(items, list) and items
        ]
        self.notes: list[str] = []  # items that needn't be
        self.steps: deque[Step] = deque()
        self._last_steps: deque[Step] = deque()  # once the new queues and exchanges show
        self._broker = broker
        self._only = only
        self._sections = {name: document.items(name) for name in _SECTIONS}
        self._ended = ended
        self._reserved: list[int] = []
        self._new_users: set[str] = set()
        self._hosts: dict[str, _Host] = {}

    def reading(self) -> Steps:
        for name, (kind, read) in _SECTIONS.items():
            if self._only is None or name not in _BROKER_WIDE:
                for item in self._sections[name]:
                    yield from self._adding(kind, read, item)
            elif self._sections[name]:
                self.notes.append(f"section '{name}': it is no part of one virtual host")

    def applying(self) -> Steps:
        """Items with problems, and those that depend on them, are left out."""
        yield from _taking(self.steps)
        hosts = [(self._broker.vhosts[name], host) for name, host in self._hosts.items()]
        for vhost, host in hosts:
            host.show(vhost)
        self._broker.version += 1
        yield from _taking(self._last_steps)
        for vhost, host in hosts:
            vhost.policy_updates.put(host.new_policies)
            yield None

    def apply(self) -> None:
        """In one piece, after which its policies are in force."""
        run_through(self.applying())
        for vhost in self._broker.vhosts.values():
            vhost.policy_updates.finish()

    def releasing(self) -> Steps:
        """Give back its names, and free any steps that weren't taken."""
        while self._reserved and self._ended is not None:
            self._broker.catalog.release(self._reserved.pop(), self._ended)
            yield None
        for steps in self.steps, self._last_steps:
            while steps:
                steps.pop()
                yield None

    def _adding(self, kind: str, read: "_Reader", item: object) -> Steps:
        yield None
        try:
            item = item_of(item)
            yield from read(self, Fields(item)) or ()
        except Postponed as postponed:  # something of that name is being deleted
            yield postponed.until
            yield from self._adding(kind, read, item)
        except AmqpError as error:
            self.problems.append(f"{_label(kind, item)}: {error.detail}")
        except RoutingError as error:
            self.problems.append(f"{_label(kind, item)}: {error}")
        except _Needless as reason:
            self.notes.append(f"{_label(kind, item)}: {reason}")

    def _reserve(self, kind: str, vhost: str, name: str) -> None:
        if self._ended is not None:
            catalog = self._broker.catalog
            catalog.rely_on(kind, vhost, name)
            self._reserved.append(catalog.reserve(kind, vhost, name, self._ended))

    def _host(self, name: str) -> _Host:
        if name not in self._hosts:
            self._hosts[name] = _Host(self._broker.vhosts.get(name))
        return self._hosts[name]

    def _vhost_of(self, item: Fields) -> str:
        if self._only is not None:
            return self._only.name
        name = item.text("vhost")
        if name not in self._hosts and name not in self._broker.vhosts:
            raise precondition_failed("there is no such virtual host")
        return name

    def _user_of(self, item: Fields) -> str:
        name = item.text("user")
        if name not in self._new_users and name not in self._broker.users.by_name:
            raise precondition_failed("there is no such user")
        return name

    def _for_user(self, name: str, change: Callable[[User], None]) -> Step:
        by_name = self._broker.users.by_name
        return lambda: change(by_name[name]) if name in by_name else None

    def _vhost(self, item: Fields) -> None:
        broker = self._broker
        settings = parse.read_vhost(item, broker)
        broker.catalog.rely_on("vhost", settings.name)
        self._host(settings.name).default_queue_type = settings.default_queue_type
        self.steps.append(lambda: parse.read_vhost(item, broker).apply(broker))

    def _user(self, item: Fields) -> None:
        if "password" in item:
            raise precondition_failed("'password' must be text, and have no 'password_hash' too")
        name, tags, users = item.name(), item.words("tags"), self._broker.users
        parse.read_password(item, self._broker)
        limits = parse.read_limits(
            item.mapping("limits") | item.mapping("more_limits"), USER_LIMITS
        )
        self._new_users.add(name)

        def put() -> None:
            if "password_hash" in item or name in users.by_name:
                user = users.put(name, parse.read_password(item, self._broker), tags)
                user.limits = user.limits | limits
                users.save(user)

        self.steps.append(put)

    def _permissions(self, item: Fields) -> None:
        users, name, vhost = self._broker.users, self._user_of(item), self._vhost_of(item)
        grant = partial(
            users.set_permissions, vhost=vhost, patterns=parse.read_patterns(item, *FULL_ACCESS)
        )

        def replace(user: User) -> None:
            if vhost in user.permissions:
                grant(user)

        self.steps.append(self._for_user(name, replace))
        self._last_steps.append(self._for_user(name, grant))

    def _topic_permissions(self, item: Fields) -> None:
        users, name, vhost = self._broker.users, self._user_of(item), self._vhost_of(item)
        topics = vhost, item.short("exchange"), parse.read_patterns(item, "write", "read")
        self.steps.append(self._for_user(name, lambda it: users.set_topic_permissions(it, *topics)))

    def _global_parameter(self, item: Fields) -> None:
        if item.name() in _RABBITMQ_BOOKKEEPING or not item.values.get("value"):
            return
        if item.name() in _CLUSTER_LABELS:
            raise _Needless("it describes the cluster that was exported")
        raise precondition_failed("global parameters are not supported")

    def _parameter(self, item: Fields) -> None:
        if item.text("component") != "vhost-limits":
            raise precondition_failed(f"'{item.text('component')}' is not supported")
        name = self._vhost_of(item)
        limits = self._host(name).limits = parse.read_limits(item.mapping("value"), VHOST_LIMITS)

        def put() -> None:
            self._broker.vhosts[name].limits = limits
            self._broker.vhosts[name].save()

        self.steps.append(put)

    def _policy(self, item: Fields) -> Steps:
        vhosts, vhost, policy = self._broker.vhosts, self._vhost_of(item), parse.read_policy(item)
        if vhost in vhosts:
            yield from parse.trying_pattern(policy, vhosts[vhost])
        self._host(vhost).policies.put(policy)
        self._host(vhost).new_policies.append(policy)
        self.steps.append(lambda: vhosts[vhost].store_policy(policy))

    def _exchange(self, item: Fields) -> Steps:
        vhost, name = self._vhost_of(item), topology.clean_name(item.short("name"))
        if name in BUILT_IN_EXCHANGES:
            return
        if name.startswith("amq."):
            raise _Needless("it is one of RabbitMQ's own")
        new = ExchangeDefinition(vhost, name, *parse.read_exchange(item, durable_by_default=True))
        make_router(new.type, new.arguments)
        if current := self._existing_exchange(vhost, name):
            declaring.check_same_exchange(new, current)
            return
        host = self._host(vhost)
        if name in host.new_exchanges:
            raise precondition_failed("it is defined twice")
        self._reserve("exchange", vhost, name)
        host.new_exchanges[name] = new
        policy = yield from host.policies.choosing("exchanges", name)
        self.steps.append(partial(self._add_exchange, new, policy))

    def _add_exchange(self, new: ExchangeDefinition, policy: Policy | None) -> None:
        vhost = self._broker.vhosts[new.vhost]
        vhost.add_exchange_under(policy, Exchange(new))
        self._hosts[new.vhost].hidden[new.name] = vhost.exchanges.pop(new.name)

    def _existing_exchange(self, vhost: str, name: str) -> ExchangeDefinition | None:
        current = self._broker.vhosts.get(vhost)
        return current.exchanges[name].definition if current and name in current.exchanges else None

    def _queue(self, item: Fields) -> Steps:
        vhost, name = self._vhost_of(item), _queue_name(item, "name")
        host = self._host(vhost)
        shape = host.default_queue_type, *parse.read_queue(item, durable_by_default=True)
        new = declaring.with_final_type(QueueDefinition(vhost, name, *shape))
        if current := self._existing_queue(vhost, name):
            declaring.check_same_queue(new, current.definition)
            return
        declaring.check_new_queue(new, False)
        new = new._replace(terms=_read_terms(item))
        if name in host.new_queues:
            raise precondition_failed("it is defined twice")
        count = len(self._broker.vhosts[vhost].queues) if vhost in self._broker.vhosts else 0
        if is_at_limit(host.limits, "max-queues", count + len(host.new_queues)):
            raise precondition_failed("the virtual host's queue limit is reached")
        self._reserve("queue", vhost, name)
        host.new_queues.add(name)
        policy = yield from host.policies.choosing(QUEUE_TYPES[new.type].policy_target, name)
        self.steps.append(partial(self._add_queue, new, policy))

    def _add_queue(self, new: QueueDefinition, policy: Policy | None) -> None:
        vhost, host, key = self._broker.vhosts[new.vhost], self._hosts[new.vhost], new.name.encode()
        vhost.add_queue_under(policy, self._broker.make_queue(vhost, new), None)
        host.hidden_queues[new.name] = vhost.queues.pop(new.name)
        host.hidden_addresses[key] = vhost.routing.addressable.pop(key)

    def _existing_queue(self, vhost: str, name: str) -> Queue | None:
        """Raises `ChannelError` for an exclusive one."""
        current = self._broker.vhosts.get(vhost)
        queue = None if current is None else current.queues.get(name)
        if queue is not None and queue.owner is not None:
            raise locked(queue)
        return queue

    def _planned_exchange(self, vhost: str, name: str) -> tuple[str, Table]:
        """The type and arguments of an exchange that exists, or will after the steps so far."""
        topology.refuse_default_exchange(name)
        found = self._existing_exchange(vhost, name) or self._host(vhost).new_exchanges.get(name)
        if found:
            return found.type, found.arguments
        if name not in BUILT_IN_EXCHANGES:
            raise precondition_failed(f"there is no exchange '{name}'")
        return BUILT_IN_EXCHANGES[name], NO_ARGUMENTS

    def _binding(self, item: Fields) -> None:
        vhost, source = self._vhost_of(item), topology.clean_name(item.short("source"))
        kind = item.choice("destination_type", "queue", "exchange")
        key, arguments = item.short("routing_key", ""), item.table()
        name, host = topology.clean_name(item.name("destination")), self._host(vhost)
        if kind == "exchange":
            self._planned_exchange(vhost, name)
        elif not (
            self._existing_queue(vhost, _queue_name(item, "destination")) or name in host.new_queues
        ):
            raise precondition_failed(f"there is no queue '{name}'")
        trial = make_router(*self._planned_exchange(vhost, source))
        trial.bind(Rule(key.encode(), arguments.values, None, name))
        steps = self.steps if source in host.new_exchanges else self._last_steps
        steps.append(partial(self._bind, vhost, source, kind, name, key, arguments))

    def _bind(self, place: str, source: str, kind: str, name: str, key: str, table: Table) -> None:
        """Unless an end has been deleted, or replaced by one that the binding doesn't fit."""
        vhost, host = self._broker.vhosts[place], self._hosts[place]

        def exchange(name: str) -> Exchange:
            return host.hidden.get(name) or vhost.exchange(name)

        def queue(name: str) -> Queue | None:
            return host.hidden_queues.get(name) or self._existing_queue(place, name)

        with suppress(ChannelError):
            destination = queue(name) if kind == "queue" else exchange(name)
            if destination is not None:
                vhost.bind(Binding(exchange(source), destination, key, table))


def plan_at_once(broker: Broker, document: Fields, only: VirtualHost | None = None) -> Plan:
    """Make a plan in one piece, and apply it before anything else changes the broker."""
    plan = Plan(broker, document, only)
    run_through(plan.reading())
    return plan


def _taking(steps: deque[Step]) -> Steps:
    while steps:
        steps.popleft()()
        yield None


_Reader = Callable[[Plan, Fields], Steps | None]

# The sections in the order of their import, each with what an item is called and how it is read.
_SECTIONS: dict[str, tuple[str, _Reader]] = {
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

"""Rebuild a broker from its stored definitions, or give a new one its first."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from amqp_server.broker.auth.passwords import SHA256, hash_password
from amqp_server.broker.auth.users import FULL_ACCESS, GUEST
from amqp_server.broker.broker import Broker
from amqp_server.broker.definitions import ExchangeDefinition, QueueDefinition, QueueStorage, Stored
from amqp_server.broker.patterns.matching import problem_with
from amqp_server.broker.policies import Policy
from amqp_server.broker.routing.destination import Binding
from amqp_server.broker.vhost import VirtualHost, open_queue
from amqp_server.persistence.store import Store
from amqp_server.wire.tables import Table

log = logging.getLogger(__name__)

INITIALISED: list[object] = ["initialised"]
# In place of a first user: the import of a definitions file decides who the first users are.
LEFT_TO_IMPORT = "", ""


def _vhost(broker: Broker, stored: Stored, name: str) -> None:
    vhost = broker.vhosts[name] = broker.vhosts.get(name) or VirtualHost(broker, name)
    vhost.description, vhost.tags = stored["description"], stored["tags"]
    vhost.default_queue_type, vhost.limits = stored["default_queue_type"], stored["limits"]


def _user(broker: Broker, stored: Stored, name: str) -> None:
    broker.users.restore(name, stored)


def _policy(broker: Broker, stored: Stored, vhost: str, name: str) -> None:
    if problem := problem_with(stored["pattern"]):  # an earlier release accepted it
        log.warning("policy '%s' in vhost '%s' needs a new pattern: %s", name, vhost, problem)
    broker.vhosts[vhost].set_policy(Policy(name, **stored))


def _exchange(broker: Broker, stored: Stored, vhost: str, name: str) -> None:
    definition = ExchangeDefinition.decode(vhost, name, stored)
    broker.vhosts[vhost].add_exchange(definition, stored.get("waiting"))


def _queue(broker: Broker, stored: Stored, vhost_name: str, name: str) -> None:
    vhost, definition = broker.vhosts[vhost_name], QueueDefinition.decode(vhost_name, name, stored)
    vhost.add_queue(open_queue(vhost, definition, QueueStorage.decode(stored)))


def _binding(broker: Broker, _: None, vhost_name: str, *parts: Any) -> None:
    source, kind, name, routing_key, arguments = parts
    vhost = broker.vhosts[vhost_name]
    destination = vhost.queue(name) if kind == "queue" else vhost.exchange(name)
    vhost.bind(Binding(vhost.exchange(source), destination, routing_key, Table(arguments)))


# In the order in which they depend on one another.
RESTORERS: dict[str, Callable[..., None]] = {
    "vhost": _vhost,
    "user": _user,
    "policy": _policy,
    "exchange": _exchange,
    "queue": _queue,
    "binding": _binding,
}


def restore_steps(broker: Broker) -> Iterator[tuple[list[Any], Any, Callable[[], None]]]:
    """Each definition's key and value, and the call that restores it."""
    definitions = broker.store.definitions()
    for kind, restore in RESTORERS.items():
        for key, stored in definitions:
            if key[0] == kind:
                yield key, stored, partial(restore, broker, stored, *key[1:])
        for vhost in broker.vhosts.values():  # before there are queues to go through
            vhost.policy_updates.finish()


def restore_broker(store: Store, now_ms: int, first_user: tuple[str, str] | None = None) -> Broker:
    """`first_user`, a name and password, takes the place of guest in a new data directory."""
    broker = Broker(store, now_ms)
    for _, _, restore in restore_steps(broker):
        restore()
    if not broker.users.by_name and not store.is_defined(INITIALISED):
        initialise(broker, first_user)
    return broker


def initialise(broker: Broker, first_user: tuple[str, str] | None) -> None:
    if first_user == LEFT_TO_IMPORT:  # nothing is stored, so it stays new if that import fails
        broker.users.is_left_to_import = True
        return
    if first_user is None:  # a slow hash would hide nothing here, and delay every first start
        name, password = GUEST, hash_password(GUEST.encode(), SHA256)
    else:
        name, password = first_user[0], hash_password(first_user[1].encode())
    user = broker.users.put(name, password, ["administrator"])
    broker.users.set_permissions(user, broker.add_vhost("/").name, FULL_ACCESS)
    broker.catalog.define(INITIALISED, None)  # so that deleting them all doesn't bring guest back

"""Declare, delete, bind and unbind on a session's behalf, with RabbitMQ's rules and answers.

Each function either raises `ChannelError` and changes nothing, or makes its whole change. Call
them within the catalog's `change`.
"""

from __future__ import annotations

import secrets

from amqp_server.broker import declaring
from amqp_server.broker.auth.users import is_at_limit
from amqp_server.broker.definitions import ExchangeDefinition, QueueDefinition
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.types import QUEUE_TYPES
from amqp_server.broker.routing.destination import Binding
from amqp_server.broker.routing.exchange import Exchange, make_router
from amqp_server.broker.session import Session, locked
from amqp_server.broker.vhost import VirtualHost
from amqp_server.wire.errors import access_refused, precondition_failed
from amqp_server.wire.tables import Table


def clean_name(name: str) -> str:
    return name.replace("\n", "").replace("\r", "")


def random_name(prefix: str) -> str:
    return prefix + secrets.token_urlsafe(16)


def random_queue_name() -> str:
    return random_name("amq.gen-")


def _refuse_reserved(kind: str, name: str) -> None:
    if name.startswith(declaring.RESERVED_PREFIX):
        raise access_refused(f"{kind} name '{name}' contains reserved prefix 'amq.*'")


def refuse_default_exchange(name: str) -> None:
    if not name:
        raise access_refused("operation not permitted on the default exchange")


def _require_forwarding(session: Session, kind: str, name: str, exchange: object) -> None:
    """Naming a dead-letter or alternate exchange reads from one thing and writes to another."""
    if isinstance(exchange, str):
        session.access.require("read", kind, name)
        session.access.require("write", "exchange", exchange)


def declare_exchange(
    session: Session,
    name: str,
    exchange_type: str,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    arguments: Table,
) -> None:
    name, vhost = clean_name(name), session.vhost
    flags = durable, auto_delete, internal
    new = ExchangeDefinition(vhost.name, name, exchange_type, *flags, arguments)
    make_router(exchange_type, arguments)
    refuse_default_exchange(name)
    session.access.require("configure", "exchange", name)
    vhost.rely_on("exchange", name)
    if name in vhost.exchanges:
        declaring.check_same_exchange(new, vhost.exchanges[name].definition)
        return
    _refuse_reserved("exchange", name)
    _require_forwarding(session, "exchange", name, arguments.values.get("alternate-exchange"))
    vhost.catalog.claim()
    policy = vhost.policy_updates.choose("exchanges", name)
    session.admit("exchange", name, arguments)
    vhost.add_exchange_under(policy, Exchange(new))


def delete_exchange(session: Session, name: str, if_unused: bool) -> None:
    name, vhost = clean_name(name), session.vhost
    refuse_default_exchange(name)
    if name.startswith(declaring.RESERVED_PREFIX):
        raise access_refused(f"deletion of system {vhost.describe('exchange', name)} not allowed")
    session.access.require("configure", "exchange", name)
    vhost.rely_on("exchange", name)
    exchange = vhost.exchanges.get(name)
    if exchange is not None:
        if if_unused and exchange.bindings:
            raise precondition_failed(f"{exchange.describe()} in use")
        vhost.delete_exchange(exchange)


def declare_queue(
    session: Session,
    name: str,
    durable: bool,
    exclusive: bool,
    auto_delete: bool,
    arguments: Table,
    server_name: str = "",
) -> Queue:
    """With an empty name, it gets `server_name`, which is a `random_queue_name`."""
    name, vhost = clean_name(name), session.vhost
    _refuse_reserved("queue", name)
    name = name or server_name
    session.access.require("configure", "queue", name)
    shape = vhost.default_queue_type, durable and not exclusive, auto_delete, arguments
    new = declaring.with_final_type(QueueDefinition(vhost.name, name, *shape, session.user.name))
    owner = session if exclusive else None

    vhost.rely_on("queue", name)
    queue = vhost.queues.get(name)
    if queue is not None:
        if queue.owner is not owner:
            raise locked(queue)
        declaring.check_same_queue(new, queue.definition)
        return queue

    declaring.check_new_queue(new, exclusive)
    _require_forwarding(session, "queue", name, arguments.values.get("x-dead-letter-exchange"))
    _check_queue_limits(session, name)
    vhost.catalog.claim()
    policy = vhost.policy_updates.choose(QUEUE_TYPES[new.type].policy_target, name)
    session.admit("queue", name, arguments)
    queue = vhost.broker.make_queue(vhost, new)
    vhost.add_queue_under(policy, queue, owner)
    return queue


def _check_queue_limits(session: Session, name: str) -> None:
    vhost, user = session.vhost, session.user
    for whose, limits, count in (
        (f'in vhost "{vhost.name}"', vhost.limits, len(vhost.queues)),
        (f'of user "{user.name}"', user.limits, session.broker.users.queue_counts[user.name]),
    ):
        if is_at_limit(limits, "max-queues", count):
            limit = limits["max-queues"]
            raise precondition_failed(
                f'cannot declare queue "{name}": queue limit {whose} ({limit}) is reached'
            )


def deletable_queue(session: Session, name: str) -> Queue | None:
    """The queue of that name, if there is one. Raises unless the session may delete it."""
    name = clean_name(name)
    session.access.require("configure", "queue", name)
    queue = session.vhost.queues.get(name)
    if queue is not None:
        session.check_lock(queue)
    return queue


def require_binding_rights(session: Session, source: str, kind: str, name: str, key: str) -> None:
    session.access.require("write", kind, name)
    refuse_default_exchange(source)
    if kind == "exchange":
        refuse_default_exchange(name)
    session.access.require("read", "exchange", source)
    exchange = session.vhost.exchanges.get(source)
    if exchange is not None and exchange.routing_type == "topic":
        session.access.require_topic("read", source, key)


def _rely_on_ends(vhost: VirtualHost, source: str, kind: str, name: str) -> None:
    """Between durable ends, another client may just have made or removed the same binding."""
    vhost.rely_on("exchange", source)
    vhost.rely_on(kind, name)
    exchange = vhost.exchanges.get(source)
    destination = vhost.queues.get(name) if kind == "queue" else vhost.exchanges.get(name)
    if exchange and destination and exchange.durable and destination.durable:
        vhost.catalog.rely_on_all()


def bind(
    session: Session, source: str, kind: str, name: str, routing_key: str, arguments: Table
) -> Binding:
    """`kind` says whether `name` is a "queue" or an "exchange"."""
    source, name, vhost = clean_name(source), clean_name(name), session.vhost
    require_binding_rights(session, source, kind, name, routing_key)
    _rely_on_ends(vhost, source, kind, name)
    exchange = vhost.exchange(source)
    destination = session.queue(name, "write") if kind == "queue" else vhost.exchange(name)
    binding = Binding(exchange, destination, routing_key, arguments)
    if binding.identity() not in exchange.bindings:
        session.admit("binding", routing_key, arguments)
    vhost.bind(binding)
    return binding


def unbind(
    session: Session, source: str, kind: str, name: str, routing_key: str, arguments: Table
) -> None:
    source, name, vhost = clean_name(source), clean_name(name), session.vhost
    require_binding_rights(session, source, kind, name, routing_key)
    _rely_on_ends(vhost, source, kind, name)
    exchange = vhost.exchanges.get(source)
    destination = vhost.queues.get(name) if kind == "queue" else vhost.exchanges.get(name)
    if exchange is None or destination is None:
        return
    binding = Binding(exchange, destination, routing_key, arguments)
    if isinstance(destination, Queue) and binding.identity() in exchange.bindings:
        session.check_lock(destination)
    vhost.unbind(binding)

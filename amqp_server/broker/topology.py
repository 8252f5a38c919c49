"""Declare, delete, bind and unbind on a session's behalf, with RabbitMQ's rules and answers.

Each function either raises `ChannelError` and changes nothing, or makes its whole change at
once. Call them within the catalog's `change`.
"""

from __future__ import annotations

import secrets

from amqp_server.broker.auth.users import is_at_limit
from amqp_server.broker.queues import arguments as queue_arguments
from amqp_server.broker.queues.arguments import ARGUMENTS, RETRY_TYPE, applies, check_equivalent
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.destination import Binding, Destination
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.session import Session, locked
from amqp_server.wire.errors import access_refused, precondition_failed
from amqp_server.wire.tables import Table


def clean_name(name: str) -> str:
    return name.replace("\n", "").replace("\r", "")


def random_name(prefix: str) -> str:
    return prefix + secrets.token_urlsafe(16)


def _refuse_reserved(kind: str, name: str) -> None:
    if name.startswith("amq."):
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
) -> Exchange:
    name, vhost = clean_name(name), session.vhost
    new = Exchange(vhost, name, exchange_type, durable, auto_delete, internal, arguments)
    refuse_default_exchange(name)
    session.access.require("configure", "exchange", name)
    current = vhost.exchanges.get(name)
    if current is not None:
        check_same_exchange(new, current)
        return current
    _refuse_reserved("exchange", name)
    _require_forwarding(session, "exchange", name, arguments.values.get("alternate-exchange"))
    session.broker.quota.admit(session, "exchange", name, arguments)
    vhost.add_exchange(new)
    return new


def check_same_exchange(new: Exchange, current: Exchange) -> None:
    subject = current.describe()
    check_equivalent(subject, "type", new.type, current.type)
    check_equivalent(subject, "durable", new.durable, current.durable)
    check_equivalent(subject, "auto_delete", new.auto_delete, current.auto_delete)
    check_equivalent(subject, "internal", new.internal, current.internal)
    name = "alternate-exchange"
    check_equivalent(
        subject, name, new.arguments.values.get(name), current.arguments.values.get(name)
    )


def delete_exchange(session: Session, name: str, if_unused: bool) -> None:
    name, vhost = clean_name(name), session.vhost
    refuse_default_exchange(name)
    if name.startswith("amq."):
        raise access_refused(f"deletion of system {vhost.describe('exchange', name)} not allowed")
    session.access.require("configure", "exchange", name)
    exchange = vhost.exchanges.get(name)
    if exchange is not None:
        if if_unused and exchange.bindings:
            raise precondition_failed(f"{exchange.describe()} in use")
        vhost.delete_exchange(exchange)


def declare_queue(
    session: Session, name: str, durable: bool, exclusive: bool, auto_delete: bool, arguments: Table
) -> Queue:
    """With an empty name, the broker chooses one."""
    name, vhost = clean_name(name), session.vhost
    _refuse_reserved("queue", name)
    durable = durable and not exclusive
    may_be_quorum = durable and not auto_delete and name != ""
    default_type = vhost.default_queue_type if may_be_quorum else "classic"
    queue_type = str(arguments.values.get("x-queue-type", default_type))
    name = name or random_name("amq.gen-")
    subject = vhost.describe("queue", name)
    session.access.require("configure", "queue", name)
    queue_arguments.check_values(arguments.values, subject)

    queue = vhost.queues.get(name)
    if queue is not None:
        if queue.owner is not (session if exclusive else None):
            raise locked(queue)
        check_same_queue(queue, queue_type, durable, auto_delete, arguments)
        return queue

    queue_arguments.check_type(arguments.values, queue_type, subject)
    if queue_type == "quorum" and not may_be_quorum:
        flaws = {
            "exclusive-owner": exclusive,
            "auto-delete": auto_delete,
            "non-durable": not durable,
        }
        flaw = next((flaw for flaw, found in flaws.items() if found), "server-named")
        raise precondition_failed(f"invalid property '{flaw}' for {subject}")
    _require_forwarding(session, "queue", name, arguments.values.get("x-dead-letter-exchange"))
    _check_queue_limits(session, name)
    session.broker.quota.admit(session, "queue", name, arguments)
    queue = vhost.catalog.make_queue(session, name, queue_type, durable, auto_delete, arguments)
    queue.creator = session.user.name
    if exclusive:
        queue.owner = session
        session.exclusive_queues[queue] = None
    vhost.add_queue(queue)
    return queue


def check_same_queue(
    queue: Queue, queue_type: str, durable: bool, auto_delete: bool, arguments: Table
) -> None:
    subject = queue.describe()
    check_equivalent(subject, "durable", durable, queue.durable)
    check_equivalent(subject, "auto_delete", auto_delete, queue.auto_delete)
    received, current = arguments.values, queue.arguments.values
    for name in sorted((received.keys() | current.keys()) & ARGUMENTS.keys()):
        if ARGUMENTS[name].compared and applies(name, queue.type, RETRY_TYPE in current):
            check_equivalent(subject, name, received.get(name), current.get(name))
    check_equivalent(subject, "x-queue-type", queue_type, queue.type)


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


def delete_queue(session: Session, name: str, if_unused: bool, if_empty: bool) -> int:
    queue = deletable_queue(session, name)
    return 0 if queue is None else queue.delete(if_unused, if_empty)


def require_binding_rights(session: Session, source: str, kind: str, name: str, key: str) -> None:
    session.access.require("write", kind, name)
    refuse_default_exchange(source)
    if kind == "exchange":
        refuse_default_exchange(name)
    session.access.require("read", "exchange", source)
    exchange = session.vhost.exchanges.get(source)
    if exchange is not None and exchange.routing_type == "topic":
        session.access.require_topic("read", source, key)


def bind(
    session: Session, source: str, kind: str, name: str, routing_key: str, arguments: Table
) -> Binding:
    """`kind` says whether `name` is a "queue" or an "exchange"."""
    source, name, vhost = clean_name(source), clean_name(name), session.vhost
    require_binding_rights(session, source, kind, name, routing_key)
    exchange = vhost.exchange(source)
    destination = session.queue(name, "write") if kind == "queue" else vhost.exchange(name)
    binding = Binding(exchange, destination, routing_key, arguments)
    if binding.identity() not in exchange.bindings:
        session.broker.quota.admit(session, "binding", routing_key, arguments)
    vhost.bind(binding)
    return binding


def unbind(
    session: Session, source: str, kind: str, name: str, routing_key: str, arguments: Table
) -> None:
    source, name, vhost = clean_name(source), clean_name(name), session.vhost
    require_binding_rights(session, source, kind, name, routing_key)
    exchange = vhost.exchanges.get(source)
    destination: Destination | None = (vhost.queues if kind == "queue" else vhost.exchanges).get(
        name
    )
    if exchange is None or destination is None:
        return
    binding = Binding(exchange, destination, routing_key, arguments)
    if isinstance(destination, Queue) and binding.identity() in exchange.bindings:
        session.check_lock(destination)
    vhost.unbind(binding)

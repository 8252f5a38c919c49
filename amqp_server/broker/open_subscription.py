"""Open a one-call subscription: all of it, or with an error none of it."""

from amqp_server.broker import topology
from amqp_server.broker.definitions import Terms
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.destination import Binding
from amqp_server.broker.session import Session
from amqp_server.broker.vhost import VirtualHost
from amqp_server.wire.errors import ChannelError, ReplyCode, precondition_failed
from amqp_server.wire.tables import NO_ARGUMENTS, Table

_MAX_NAME_BYTES = 255


def asks_for_subscription(arguments: Table) -> bool:
    return "x-client-id" in arguments.values or "x-topic" in arguments.values


def _text(arguments: Table, name: str, default: str | None) -> str:
    value = arguments.values.get(name, default)
    if not (isinstance(value, str) and value.isprintable() and _fits(value)):
        raise precondition_failed(
            f"a subscription needs '{name}' as text of at most {_MAX_NAME_BYTES} bytes, "
            f"not {value!r}"
        )
    return value


def _fits(text: str) -> bool:
    return len(text.encode()) <= _MAX_NAME_BYTES


def open_subscription(session: Session, name: str, exclusive: bool, arguments: Table) -> Queue:
    """Create or resume the queue `CLIENT_ID.NAME` and its binding. Raises `ChannelError`."""
    vhost = session.vhost
    client_id, name = _text(arguments, "x-client-id", None), topology.clean_name(name)
    queue_name = f"{client_id}.{name}"
    if not (client_id and name and _fits(queue_name)):
        raise precondition_failed(
            f"a subscription needs a client id and a name, together under {_MAX_NAME_BYTES} bytes"
        )
    session.access.require("configure", "queue", queue_name)
    session.access.require("read", "queue", queue_name)
    _check_holder(session, client_id)

    vhost.catalog.rely_on_all()
    vhost.rely_on("queue", queue_name)
    queue = vhost.queues.get(queue_name)
    before = None if queue is None else queue.definition.terms
    topic = _text(arguments, "x-topic", before and before.topic)
    terms = Terms(client_id, name, _text(arguments, "x-exchange", "amq.topic"), topic)
    if before is not None and not {"x-topic", "x-exchange"} & arguments.values.keys():
        terms = terms._replace(exchange=before.exchange)
    _check_source(session, terms, queue_name)
    if queue is None:
        queue = topology.declare_queue(session, queue_name, True, False, False, NO_ARGUMENTS)
    else:
        _check_resumable(session, queue, terms, exclusive)

    if before != terms or client_id not in session.client_ids:
        vhost.catalog.claim()
    _rebind(vhost, queue, terms)
    session.hold_client_id(client_id)
    return queue


def _check_holder(session: Session, client_id: str) -> None:
    holder = session.vhost.client_ids.get(client_id, session)
    if holder is not session:
        raise ChannelError(
            ReplyCode.RESOURCE_LOCKED,
            f"client id '{client_id}' is in use by connection {holder.client} "
            f"of user '{holder.user.name}'",
        )


def _check_source(session: Session, terms: Terms, queue_name: str) -> None:
    topology.require_binding_rights(session, terms.exchange, "queue", queue_name, terms.topic)
    session.vhost.rely_on("exchange", terms.exchange)
    exchange = session.vhost.exchange(terms.exchange)
    if exchange.routing_type != "topic" or not exchange.durable:
        raise precondition_failed(
            f"a subscription needs a durable topic exchange, and {exchange.describe()} is not one"
        )


def _check_resumable(session: Session, queue: Queue, terms: Terms, exclusive: bool) -> None:
    session.check_lock(queue)
    queue.consumers.check_room_for(exclusive, queue.describe())
    before = queue.definition.terms
    if before is not None and before.client_id != terms.client_id:
        raise precondition_failed(
            f"{queue.describe()} is the subscription of client id '{before.client_id}'"
        )
    if not queue.durable or queue.definition.auto_delete:
        raise precondition_failed(f"{queue.describe()} exists, and would not outlast its reader")


def _rebind(vhost: VirtualHost, queue: Queue, terms: Terms) -> None:
    before = queue.definition.terms
    vhost.bind(Binding(vhost.exchange(terms.exchange), queue, terms.topic, NO_ARGUMENTS))
    if before is not None and before != terms and before.exchange in vhost.exchanges:
        vhost.unbind(Binding(vhost.exchange(before.exchange), queue, before.topic, NO_ARGUMENTS))
    queue.set_terms(terms)
    queue.save()

"""The methods of the exchange and queue classes. Parameters are the methods' arguments."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from pamqp import base
from pamqp.commands import Exchange, Queue

from amqp_server.broker import topology
from amqp_server.broker.queues import queue as queues
from amqp_server.broker.queues.deletion import check_and_delete
from amqp_server.broker.routing.routes import REPLY_PREFIX
from amqp_server.runtime.future import Future
from amqp_server.wire.errors import not_found
from amqp_server.wire.methods import encode_method
from amqp_server.wire.properties import DIRECT_REPLY_TO
from amqp_server.wire.tables import Table

if TYPE_CHECKING:
    from amqp_server.frontends.amqp091.channel import Channel


def _payload(nowait: bool, method: type[base.Frame], *values: object) -> bytes | None:
    return None if nowait else encode_method(method, *values)


def _change(channel: Channel, action: Callable[[], object], reply: bytes | None) -> None:
    """Even a change that changes nothing may wait, since another client may just have made it."""
    channel.reply_after(channel.unless_nowait(channel.change(action), reply is None), reply)


def queue_name(channel: Channel, name: str) -> str:
    if not (name or channel.last_queue):
        raise not_found("no previously declared queue")
    return name or channel.last_queue


def declare_exchange(
    channel: Channel,
    name: str,
    exchange_type: str,
    passive: bool,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    nowait: bool,
    arguments: Table,
) -> None:
    session, flags = channel.session, (durable, auto_delete, internal)

    def declare() -> None:
        if passive:
            topology.refuse_default_exchange(name)
            session.vhost.rely_on("exchange", topology.clean_name(name))
            session.vhost.exchange(topology.clean_name(name))
        else:
            topology.declare_exchange(session, name, exchange_type, *flags, arguments)

    _change(channel, declare, _payload(nowait, Exchange.DeclareOk))


def delete_exchange(channel: Channel, name: str, if_unused: bool, nowait: bool) -> None:
    delete = partial(topology.delete_exchange, channel.session, name, if_unused)
    _change(channel, delete, _payload(nowait, Exchange.DeleteOk))


def bind_exchange(
    channel: Channel, destination: str, source: str, key: str, nowait: bool, arguments: Table
) -> None:
    bind = partial(topology.bind, channel.session, source, "exchange", destination, key, arguments)
    _change(channel, bind, _payload(nowait, Exchange.BindOk))


def unbind_exchange(
    channel: Channel, destination: str, source: str, key: str, nowait: bool, arguments: Table
) -> None:
    ends = source, "exchange", destination
    unbind = partial(topology.unbind, channel.session, *ends, key, arguments)
    _change(channel, unbind, _payload(nowait, Exchange.UnbindOk))


def declare_queue(
    channel: Channel,
    name: str,
    passive: bool,
    durable: bool,
    exclusive: bool,
    auto_delete: bool,
    nowait: bool,
    arguments: Table,
) -> None:
    session, encoded = channel.session, name.encode()
    if encoded == DIRECT_REPLY_TO or encoded.startswith(REPLY_PREFIX):
        if encoded != DIRECT_REPLY_TO and not session.vhost.routing.has_requester(encoded):
            raise not_found(f"no {session.vhost.describe('queue', name)}")
        channel.reply(_payload(nowait, Queue.DeclareOk, name, 0, 1))
        return

    flags = durable, exclusive, auto_delete
    server_name = "" if topology.clean_name(name) else topology.random_queue_name()

    def declare() -> queues.Queue:
        if not passive:
            return topology.declare_queue(session, name, *flags, arguments, server_name)
        session.vhost.rely_on("queue", topology.clean_name(name))
        queue = session.vhost.queue(topology.clean_name(name))
        session.check_lock(queue)
        return queue

    def report(queue: queues.Queue) -> None:
        channel.last_queue = queue.name
        _reply_with(channel, queue.backend.redeclare(), nowait, Queue.DeclareOk, queue.name)

    channel.wait_for(channel.unless_nowait(channel.change(declare), nowait), report)


def _reply_with(
    channel: Channel, future: Future, nowait: bool, method: type[base.Frame], *first: object
) -> None:
    """Reply with the answer's count or counts."""

    def reply(value: int | Sequence[int]) -> None:
        counts = [value] if isinstance(value, int) else value
        channel.reply(_payload(nowait, method, *first, *counts))

    channel.wait_for(future, reply)


def _binding(channel: Channel, name: str, exchange: str, key: str) -> tuple[str, str, str, str]:
    queue = queue_name(channel, name)
    return exchange, "queue", queue, key if name or key else queue


def bind_queue(
    channel: Channel, name: str, exchange: str, key: str, nowait: bool, arguments: Table
) -> None:
    bind = partial(topology.bind, channel.session, *_binding(channel, name, exchange, key))
    _change(channel, partial(bind, arguments), _payload(nowait, Queue.BindOk))


def unbind_queue(channel: Channel, name: str, exchange: str, key: str, arguments: Table) -> None:
    unbind = partial(topology.unbind, channel.session, *_binding(channel, name, exchange, key))
    _change(channel, partial(unbind, arguments), encode_method(Queue.UnbindOk))


def purge_queue(channel: Channel, name: str, nowait: bool) -> None:
    queue = channel.session.queue(queue_name(channel, name), "read")
    _reply_with(channel, queue.backend.purge(), nowait, Queue.PurgeOk)


def delete_queue(
    channel: Channel, name: str, if_unused: bool, if_empty: bool, nowait: bool
) -> None:
    session, name = channel.session, topology.clean_name(queue_name(channel, name))
    queue = topology.deletable_queue(session, name)

    def delete_later_one() -> int:
        """There was none, but an import may have been about to make it."""
        session.vhost.rely_on("queue", name)
        later = topology.deletable_queue(session, name)
        return 0 if later is None else check_and_delete(later, if_unused, if_empty)

    channel.hold_cancels()
    if queue is None:
        removed = channel.change(delete_later_one)
    else:
        removed = queue.backend.delete(if_unused, if_empty)

    def report(count: int | None) -> None:
        channel.reply(_payload(nowait, Queue.DeleteOk, count))
        channel.send_held_cancels()

    is_done = queue is None or queue.is_deleted  # or else what follows must not overtake it
    channel.wait_for(channel.unless_nowait(removed, nowait and is_done), report)

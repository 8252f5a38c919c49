"""The methods that start, stop and steer consuming. Parameters are the methods' arguments."""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING

from pamqp.commands import Basic

from amqp_server.broker.arguments import check_consumer_values
from amqp_server.broker.open_subscription import asks_for_subscription, open_subscription
from amqp_server.broker.queues.backend import RETURN, Delivery
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.settings import UNLIMITED
from amqp_server.broker.topology import random_name
from amqp_server.frontends.amqp091.direct_reply import ReplyConsumer
from amqp_server.frontends.amqp091.topology_methods import queue_name
from amqp_server.frontends.consumer import ClientConsumer
from amqp_server.runtime.future import all_of, resolved
from amqp_server.wire.errors import not_allowed, not_found, not_implemented, precondition_failed
from amqp_server.wire.methods import encode_method
from amqp_server.wire.properties import DIRECT_REPLY_TO
from amqp_server.wire.tables import Table

if TYPE_CHECKING:
    from amqp_server.frontends.amqp091.channel import Channel


def qos(channel: Channel, size_bytes: int, count: int, shared: bool) -> None:
    """RabbitMQ leaves running consumers their limit, and its own clients rely on that.

    kombu, through py-amqp, expects any other broker to change it, as the specification says.
    """
    if size_bytes:
        raise not_implemented(f"prefetch_size!=0 ({size_bytes})")
    reaches_running = channel.connection.peer.properties.get("product") == "py-amqp"
    channel.deliveries.set_prefetch(count, shared, reaches_running)
    channel.send(encode_method(Basic.QosOk))


def consume(
    channel: Channel,
    name: str,
    tag: str,
    _no_local: bool,
    no_ack: bool,
    exclusive: bool,
    nowait: bool,
    arguments: Table,
) -> None:
    session, tag = channel.session, tag or random_name("amq.ctag-")
    if tag in channel.deliveries.consumers or _is_reply_tag(channel, tag):
        raise not_allowed(f"attempt to reuse consumer tag '{tag}'")
    reply = None if nowait else encode_method(Basic.ConsumeOk, tag)
    check_consumer_values(arguments.values, session.vhost.describe("queue", name))
    session.admit("consumer", tag, arguments)

    def start(queue: Queue) -> None:
        consumer = ClientConsumer(channel, queue, tag, no_ack, exclusive, arguments)
        started = channel.deliveries.start(consumer)
        channel.wait_for(started, lambda _: _announce(channel, consumer, reply))

    if name.encode() == DIRECT_REPLY_TO:
        _consume_replies(channel, tag, no_ack, reply)
    elif asks_for_subscription(arguments):
        opened = channel.change(lambda: open_subscription(session, name, exclusive, arguments))
        channel.wait_for(opened, start)
    else:
        start(session.queue(queue_name(channel, name), "read"))


def _announce(channel: Channel, consumer: ClientConsumer, reply: bytes | None) -> None:
    if consumer not in consumer.queue.consumers.all:
        raise not_found(f"{consumer.queue.describe()} has just been deleted, or is down")
    channel.reply(reply)
    consumer.announce()


def _is_reply_tag(channel: Channel, tag: str) -> bool:
    return channel.reply_consumer is not None and channel.reply_consumer.tag == tag


def _consume_replies(channel: Channel, tag: str, no_ack: bool, reply: bytes | None) -> None:
    if channel.reply_consumer is not None:
        raise precondition_failed("reply consumer already set")
    if not no_ack:
        raise precondition_failed("reply consumer cannot acknowledge")
    channel.reply_consumer = ReplyConsumer(channel, channel.publishing.publisher, tag)
    channel.reply(reply)


def cancel(channel: Channel, tag: str, nowait: bool) -> None:
    if _is_reply_tag(channel, tag):
        channel.stop_replies()
    channel.deliveries.cancel(tag)
    reply = None if nowait else encode_method(Basic.CancelOk, tag)
    channel.reply_after(all_of(channel.deliveries.barriers()), reply)


def get(channel: Channel, name: str, no_ack: bool) -> None:
    _pull(channel, channel.session.queue(queue_name(channel, name), "read"), no_ack)


def _pull(channel: Channel, queue: Queue, no_ack: bool) -> None:
    channel.wait_for(
        queue.backend.get(), lambda got: _send_got(channel, queue, no_ack, *got), _give_back
    )


def _give_back(got: tuple[Delivery | None, int]) -> None:
    delivery = got[0]
    if delivery is not None:
        delivery.settle(RETURN)


def _send_got(
    channel: Channel, queue: Queue, no_ack: bool, delivery: Delivery | None, left: int
) -> None:
    if delivery is None and left:  # it has had to wait, and now there may be one
        _pull(channel, queue, no_ack)
        return
    if delivery is None:
        for counters in queue.counters, channel.counters, channel.session.vhost.counters:
            counters.get_empty += 1
        channel.send(encode_method(Basic.GetEmpty))
        return
    channel.note_taking(queue)
    message = delivery.hand_over()
    tag = channel.deliveries.track(delivery, no_ack, UNLIMITED)
    channel.output.get_ok(channel.number, tag, delivery.redelivered, message.address, left)
    channel.output.content(channel.number, message.header, message.body)
    channel.connection.touch()


def _recover(channel: Channel, requeue: bool, reply: bytes | None) -> None:
    if not requeue:
        raise not_implemented("requeue=false")
    channel.reply_after(channel.deliveries.requeue_all() or resolved(), reply)


def recover_async(channel: Channel, requeue: bool) -> None:
    _recover(channel, requeue, None)


def recover(channel: Channel, requeue: bool) -> None:
    _recover(channel, requeue, encode_method(Basic.RecoverOk))

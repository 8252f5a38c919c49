"""Move one queue's messages here from another broker, in order.

A batch is acknowledged at the source only after this broker has it on disk. So an interruption
loses nothing, but may leave one batch in both brokers. Messages are passed on as raw bytes, because
decoding them would change integer widths, floats and strings that aren't UTF-8.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import msgpack
from pamqp.commands import Basic, Queue

from amqp_server.client.blocking import BlockingClient
from amqp_server.client.errors import ClosedByBroker
from amqp_server.client.events import ClientEvent, MessageEvent
from amqp_server.management.cli.amqp import CHANNEL, connected
from amqp_server.management.cli.api import Exit, Failure, located
from amqp_server.management.cli.output import Item, counted, progress, say
from amqp_server.management.client import ApiClient, api_path
from amqp_server.wire.frames import exchange_of, routing_key_of
from amqp_server.wire.tables import NO_ARGUMENTS

_BATCH_MESSAGES = 500
_BATCH_BYTES = 2 * 1024 * 1024
_PREFETCH = 4 * _BATCH_MESSAGES
_LULL_S = 0.05
_PATIENCE_S = 10
_TIMEOUT_S = 60
_TAG = "migrate"

# None marks a pause in the deliveries. The source may then be waiting for acknowledgements.
Arrivals = Iterator[MessageEvent | None]


@contextmanager
def opened(api: ApiClient, listener: tuple[str, int], vhost: str) -> Iterator[BlockingClient]:
    """A connection to the source. However it ends, the source requeues what is unacknowledged."""
    try:
        with connected(api, listener, vhost, "migrate", _TIMEOUT_S) as source:
            yield source
            source.finish()
    except ClosedByBroker as error:
        code = Exit.DENIED if error.code in (403, 530) else Exit.FAILED
        raise Failure(f"the source says: {error.text}", code) from None


def queue_counts(source: BlockingClient, queue: str) -> list[int]:
    """How many ready messages and how many consumers the queue has."""
    flags = True, False, False, False, False  # passive
    return source.call(CHANNEL, Queue.Declare, queue, *flags, NO_ARGUMENTS)[1:]


def _message_in(event: ClientEvent) -> MessageEvent | None:
    if event.index == Basic.Cancel.index:
        raise Failure("the source's queue was deleted", Exit.NOT_FOUND)
    return event if isinstance(event, MessageEvent) else None


def parts_of(message: MessageEvent) -> tuple[bytes, ...]:
    address = message.address()
    return exchange_of(address), routing_key_of(address), message.header(), message.body()


def consumed(source: BlockingClient, queue: str, total: int) -> Arrivals:
    """Consume `total` messages, or fewer if the source runs dry.

    Those that are already on their way when the consumer is cancelled are yielded too.
    """
    source.call(CHANNEL, Basic.Qos, 0, min(total, _PREFETCH), False)
    source.call(CHANNEL, Basic.Consume, queue, _TAG, False, False, False, False, NO_ARGUMENTS)
    while total:
        if not (event := source.poll(_LULL_S)):
            yield None
            if not (event := source.poll(_PATIENCE_S)):
                break
        if message := _message_in(event):
            total -= 1
            yield message
    source.send(CHANNEL, Basic.Cancel, _TAG, False)
    while message := _message_in(source.receive()):
        yield message


def fetched(source: BlockingClient, queue: str, total: int) -> Arrivals:
    """Take messages with basic.get.

    This is slower than consuming, but cancelling a consumer would delete an auto-delete queue.
    """
    for _ in range(total):
        source.send(CHANNEL, Basic.Get, queue, False)
        if not (message := _message_in(source.receive())):
            return
        yield message


def _batches(arrivals: Arrivals) -> Iterator[list[MessageEvent]]:
    batch: list[MessageEvent] = []
    size_bytes = 0
    for message in arrivals:
        if message is not None:
            batch.append(message)
            size_bytes += len(message.address()) + len(message.header()) + message.body_bytes
        is_full = len(batch) == _BATCH_MESSAGES or size_bytes >= _BATCH_BYTES
        if batch and (message is None or is_full):
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch


def move_queue(api: ApiClient, old: ApiClient, listener: tuple[str, int], queue: Item) -> None:
    """Raises `Failure` if messages remain at the source."""
    name, vhost = queue["name"], queue["vhost"]
    path, moved, stopped = api_path("queues", vhost, name, "contents"), 0, None
    with opened(old, listener, vhost) as source:
        total, consumers = queue_counts(source, name)
        if consumers:  # even if the queue is empty, they may requeue what they hold
            raise Failure(f"it has {counted(consumers, 'consumer')} there; stop them first")
        if not total:
            return
        arrivals = (fetched if queue["auto_delete"] else consumed)(source, name, total)
        with progress("Moving", total) as advance:
            for batch in _batches(arrivals):
                answer = api.request("POST", path, msgpack.packb(list(map(parts_of, batch))))
                if accepted := answer["accepted"]:
                    source.send(CHANNEL, Basic.Ack, batch[accepted - 1].tag, True)
                    advance(accepted)
                    moved += accepted
                if stopped := answer["stopped"]:  # why this broker refused the rest
                    break
        left = 0 if stopped else queue_counts(source, name)[0]
    say(f"Moved {counted(moved, 'message')} of {located('queue', name, vhost)}.")
    if stopped or left:
        raise Failure(stopped or f"it has {counted(left, 'message')} left; stop its publishers")

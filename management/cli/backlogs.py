"""Carry one queue's backlog over from another broker, in order.

A batch is acknowledged there only once this broker has answered that it has it on disk. However
this ends, a message is in one of the two places, or for one batch in both.
"""

from collections.abc import Callable, Iterator

import msgpack
from pamqp.commands import Basic

from amqp_server.management.cli.draining import Source, Taken
from amqp_server.management.client import ApiClient
from amqp_server.wire.tables import NO_ARGUMENTS

_BATCH_MESSAGES = 500
_BATCH_BYTES = 2 * 1024 * 1024
_PREFETCH = 4 * _BATCH_MESSAGES
_LULL_S = 0.05
_PATIENCE_S = 10
_TAG = "migrate"

# None stands for a lull: the source may be waiting for acknowledgements.
Arrivals = Iterator[Taken | None]


def consumed(source: Source, queue: str, total: int) -> Arrivals:
    """`total` messages, unless some expire first, and those that were on their way by then."""
    source.send(Basic.Qos, 0, min(total, _PREFETCH), False)
    source.expect(Basic.QosOk)
    source.send(Basic.Consume, queue, _TAG, False, False, False, False, NO_ARGUMENTS)
    source.expect(Basic.ConsumeOk)
    while total:
        if not source.has_input(_LULL_S):
            yield None
            if not source.has_input(_PATIENCE_S):
                break
        if isinstance(message := source.receive(), Taken):
            total -= 1
            yield message
    source.send(Basic.Cancel, _TAG, False)
    while isinstance(message := source.receive(), Taken):
        yield message


def fetched(source: Source, queue: str, total: int) -> Arrivals:
    """Slower, but no consumer comes and goes, which would delete an auto-delete queue."""
    for _ in range(total):
        source.send(Basic.Get, queue, False)
        if not isinstance(message := source.receive(), Taken):
            return
        yield message


def _batches(arrivals: Arrivals) -> Iterator[list[Taken]]:
    batch: list[Taken] = []
    size_bytes = 0
    for message in arrivals:
        if message is not None:
            batch.append(message)
            size_bytes += sum(map(len, message.parts))
        is_full = len(batch) == _BATCH_MESSAGES or size_bytes >= _BATCH_BYTES
        if batch and (message is None or is_full):
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch


def carry(
    source: Source, arrivals: Arrivals, api: ApiClient, path: str, advance: Callable[[int], None]
) -> str | None:
    """Returns the reason, if this broker would not take them all."""
    for batch in _batches(arrivals):
        answer = api.request("POST", path, msgpack.packb([message.parts for message in batch]))
        if accepted := answer["accepted"]:
            source.send(Basic.Ack, batch[accepted - 1].tag, True)
            advance(accepted)
        if answer["stopped"]:
            return str(answer["stopped"])
    return None

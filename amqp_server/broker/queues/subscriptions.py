"""Durable subscriptions: a durable queue, bound to a topic exchange, that waits for its reader.

Any such queue counts as one. The one-call form makes the queue and the binding from the
arguments of a basic.consume, and ties them to a client id.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from amqp_server.broker.routing.destination import Binding

if TYPE_CHECKING:
    from amqp_server.broker.queues.queue import Queue


class Terms(NamedTuple):
    """What a one-call subscription was last opened with."""

    client_id: str
    name: str
    exchange: str
    topic: str


def topic_bindings(queue: Queue) -> list[Binding]:
    return [binding for binding in queue.inbound if binding.source.routing_type == "topic"]


def is_subscription(queue: Queue) -> bool:
    return queue.terms is not None or (queue.durable and queue.topic_bindings > 0)

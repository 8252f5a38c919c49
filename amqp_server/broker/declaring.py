"""RabbitMQ's rules for what may be declared, and declared again. Clients and imports share them.

These functions change nothing. Each raises `ChannelError` for a declare that breaks a rule.
"""

from amqp_server.broker.arguments import (
    ARGUMENTS,
    RETRY_TYPE,
    check_equivalent,
    check_values,
    one_of,
    refuse_argument,
)
from amqp_server.broker.definitions import ExchangeDefinition, QueueDefinition, describe
from amqp_server.broker.queues.types import DEFAULT_TYPE, QUEUE_TYPES
from amqp_server.wire.errors import precondition_failed

RESERVED_PREFIX = "amq."


def check_same_exchange(new: ExchangeDefinition, current: ExchangeDefinition) -> None:
    subject = describe("exchange", new.name, new.vhost)
    for field in "type", "durable", "auto_delete", "internal":
        check_equivalent(subject, field, getattr(new, field), getattr(current, field))
    name = "alternate-exchange"
    received, present = new.arguments.values, current.arguments.values
    check_equivalent(subject, name, received.get(name), present.get(name))


def _transient_property(queue: QueueDefinition, exclusive: bool) -> str | None:
    """The first of its properties that a replicated queue can't have."""
    properties = {
        "exclusive-owner": exclusive,
        "auto-delete": queue.auto_delete,
        "non-durable": not queue.durable,
        "server-named": queue.name.startswith(RESERVED_PREFIX),
    }
    return next((name for name, is_set in properties.items() if is_set), None)


def with_final_type(asked: QueueDefinition) -> QueueDefinition:
    """Check its arguments, and replace its type, the virtual host's default, where they say so."""
    subject, values = describe("queue", asked.name, asked.vhost), asked.arguments.values
    is_unfit = QUEUE_TYPES[asked.type].is_replicated and _transient_property(asked, False)
    name = values.get("x-queue-type", DEFAULT_TYPE if is_unfit else asked.type)
    if name == "stream":
        refuse_argument("x-queue-type", subject, "stream queues are not supported")
    refuse_argument("x-queue-type", subject, one_of(*QUEUE_TYPES)(name))
    check_values(values, subject)
    return asked._replace(type=str(name))


def check_new_queue(queue: QueueDefinition, exclusive: bool) -> None:
    subject, values = describe("queue", queue.name, queue.vhost), queue.arguments.values
    queue_type = QUEUE_TYPES[queue.type]
    for name in values.keys() & ARGUMENTS.keys():
        if not queue_type.takes(name, RETRY_TYPE in values):
            unless = f" without '{RETRY_TYPE}'" if name == "x-delivery-limit" else ""
            refuse_argument(name, subject, f"{queue.type} queues don't take it{unless}")
    if queue_type.is_replicated and (flaw := _transient_property(queue, exclusive)):
        raise precondition_failed(f"invalid property '{flaw}' for {subject}")


def check_same_queue(new: QueueDefinition, current: QueueDefinition) -> None:
    subject, queue_type = describe("queue", new.name, new.vhost), QUEUE_TYPES[current.type]
    check_equivalent(subject, "durable", new.durable, current.durable)
    check_equivalent(subject, "auto_delete", new.auto_delete, current.auto_delete)
    received, present = new.arguments.values, current.arguments.values
    for name in sorted((received.keys() | present.keys()) & ARGUMENTS.keys()):
        if ARGUMENTS[name].compared and queue_type.takes(name, RETRY_TYPE in present):
            check_equivalent(subject, name, received.get(name), present.get(name))
    check_equivalent(subject, "x-queue-type", new.type, current.type)

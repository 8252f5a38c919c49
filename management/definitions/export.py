"""Single definitions in RabbitMQ's JSON, and the export that is made of them."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TypeVar

from amqp_server import __version__
from amqp_server.broker.auth.users import User
from amqp_server.broker.broker import Broker
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.destination import Binding
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.vhost import BUILT_IN_EXCHANGES, VirtualHost
from amqp_server.management.definitions.fields import Json, plain

Thing = TypeVar("Thing")

# Tools choose paths and fields by this, and RabbitMQ reads password hashes by it.
RABBITMQ_VERSION = "4.2.5"
VERSIONS = {
    "rabbitmq_version": RABBITMQ_VERSION,
    "product_name": "amqp-server",
    "product_version": __version__,
}


def user_json(user: User) -> Json:
    return {
        "name": user.name,
        "password_hash": user.password.encoded,
        "hashing_algorithm": user.password.algorithm,
        "tags": user.tags,
        "limits": user.limits,
    }


def vhost_json(vhost: VirtualHost) -> Json:
    metadata = {
        "description": vhost.description,
        "tags": vhost.tags,
        "default_queue_type": vhost.default_queue_type,
    }
    return {"name": vhost.name, **metadata, "metadata": metadata}


def permissions_json(users: Iterable[User]) -> list[Json]:
    return [
        {"user": user.name, "vhost": vhost, **patterns}
        for user in users
        for vhost, patterns in user.permissions.items()
    ]


def topic_permissions_json(users: Iterable[User]) -> list[Json]:
    return [
        {"user": user.name, "vhost": vhost, "exchange": exchange, **patterns}
        for user in users
        for vhost, by_exchange in user.topic_permissions.items()
        for exchange, patterns in by_exchange.items()
    ]


def policies_json(vhosts: Iterable[VirtualHost]) -> list[Json]:
    return [
        {
            "vhost": vhost.name,
            "name": policy.name,
            "pattern": policy.pattern,
            "apply-to": policy.apply_to,
            "definition": policy.definition,
            "priority": policy.priority,
        }
        for vhost in vhosts
        for policy in vhost.policies.values()
    ]


def parameters_json(vhosts: Iterable[VirtualHost]) -> list[Json]:
    return [
        {"vhost": vhost.name, "component": "vhost-limits", "name": "limits", "value": vhost.limits}
        for vhost in vhosts
        if vhost.limits
    ]


def _declared(thing: Exchange | Queue) -> Json:
    return {
        "name": thing.name,
        "vhost": thing.vhost_name,
        "type": thing.definition.type,
        "durable": thing.durable,
        "auto_delete": thing.definition.auto_delete,
        "arguments": plain(thing.definition.arguments.values),
    }


def exchange_json(exchange: Exchange) -> Json:
    return _declared(exchange) | {"internal": exchange.definition.internal}


def queue_json(queue: Queue) -> Json:
    fields = _declared(queue)
    fields["arguments"]["x-queue-type"] = queue.definition.type
    return fields


def binding_json(binding: Binding) -> Json:
    return {
        "source": binding.source.name,
        "vhost": binding.source.vhost_name,
        "destination": binding.destination.name,
        "destination_type": binding.destination.kind,
        "routing_key": binding.routing_key,
        "arguments": plain(binding.arguments.values),
    }


def _exported_user(user: User) -> Json:
    """A user, with `max-queues` moved to `more_limits`.

    RabbitMQ refuses a limit that it doesn't have, but ignores a field that it doesn't know.
    """
    fields = user_json(user) | {"limits": dict(user.limits)}
    if "max-queues" in user.limits:
        fields["more_limits"] = {"max-queues": fields["limits"].pop("max-queues")}
    return fields


def _is_portable(queue: Queue) -> bool:
    """Whether to export the queue. Exclusive and server-named ones belong to current clients."""
    return queue.owner is None and not queue.name.startswith("amq.")


def _exported_queue(queue: Queue) -> Json | None:
    if not _is_portable(queue):
        return None
    terms = queue.definition.terms
    return queue_json(queue) | ({} if terms is None else {"subscription": terms._asdict()})


def _exported_bindings(exchanges: list[Exchange], queues: list[Queue]) -> Iterator[Json | None]:
    """Those between these ends. Other exchanges are newer than the export, or being deleted."""
    sources = set(exchanges)
    for destination in chain(exchanges, queues):
        yield None
        if not isinstance(destination, Queue) or _is_portable(destination):
            for binding in list(destination.inbound):
                yield binding_json(binding) if binding.source in sources else None


def _rows(describe: Callable[[list[Thing]], list[Json]], things: list[Thing]) -> Iterator[Json]:
    for thing in things:
        yield from describe([thing])


def export(broker: Broker, only: VirtualHost | None) -> dict[str, Iterable[Json | None]]:
    """The sections of an export, made lazily. A None is no item, but a chance to pause.

    Which users, virtual hosts, queues and exchanges they hold is settled now.
    """
    vhosts = list(broker.vhosts.values()) if only is None else [only]
    queues = list(chain.from_iterable(vhost.queues.values() for vhost in vhosts))
    exchanges = list(chain.from_iterable(vhost.exchanges.values() for vhost in vhosts))
    sections: dict[str, Iterable[Json | None]] = {
        "parameters": parameters_json(vhosts),
        "policies": _rows(policies_json, vhosts),
        "queues": map(_exported_queue, queues),
        "exchanges": (exchange_json(e) for e in exchanges if e.name not in BUILT_IN_EXCHANGES),
        "bindings": _exported_bindings(exchanges, queues),
    }
    if only is not None:
        return {name: map(_without_vhost, items) for name, items in sections.items()}
    users, names = list(broker.users.by_name.values()), set(broker.vhosts)
    return {
        "users": map(_exported_user, users),
        "vhosts": map(vhost_json, vhosts),
        "permissions": (it for it in _rows(permissions_json, users) if it["vhost"] in names),
        "topic_permissions": (
            it for it in _rows(topic_permissions_json, users) if it["vhost"] in names
        ),
        "global_parameters": [],
        **sections,
    }


def _without_vhost(item: Json | None) -> Json | None:
    return item and {key: value for key, value in item.items() if key != "vhost"}

"""Single definitions in RabbitMQ's JSON, and the export that is made of them."""

from collections.abc import Iterable

from amqp_server import __version__
from amqp_server.broker.auth.users import User
from amqp_server.broker.broker import Broker
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.destination import Binding
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.vhost import BUILT_IN_EXCHANGES, VirtualHost
from amqp_server.management.definitions.fields import Json, plain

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


def _exported_queue(queue: Queue) -> Json:
    terms = queue.definition.terms
    return queue_json(queue) | ({} if terms is None else {"subscription": terms._asdict()})


def export(broker: Broker, only: VirtualHost | None) -> dict[str, Iterable[Json]]:
    """The sections of an export. Which things they hold is settled now; the JSON is made lazily."""
    vhosts = list(broker.vhosts.values()) if only is None else [only]
    queues = [each for vhost in vhosts for each in vhost.queues.values() if _is_portable(each)]
    exchanges = [each for vhost in vhosts for each in vhost.exchanges.values()]
    bindings = [binding for each in (*exchanges, *queues) for binding in each.inbound]
    sections: dict[str, Iterable[Json]] = {
        "parameters": parameters_json(vhosts),
        "policies": policies_json(vhosts),
        "queues": map(_exported_queue, queues),
        "exchanges": (exchange_json(e) for e in exchanges if e.name not in BUILT_IN_EXCHANGES),
        "bindings": map(binding_json, bindings),
    }
    if only is not None:
        return {name: map(_without_vhost, items) for name, items in sections.items()}
    users = broker.users.by_name.values()
    return {
        "users": [_exported_user(user) for user in users],
        "vhosts": [vhost_json(vhost) for vhost in vhosts],
        "permissions": permissions_json(users),
        "topic_permissions": topic_permissions_json(users),
        "global_parameters": [],
        **sections,
    }


def _without_vhost(item: Json) -> Json:
    return {key: value for key, value in item.items() if key != "vhost"}

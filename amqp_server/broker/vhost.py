"""A virtual host: its exchanges, queues, bindings and policies, and how they come and go.

Nothing here asks who is calling; `Session` does.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from amqp_server.broker.catalog import Catalog
from amqp_server.broker.definitions import (
    ExchangeDefinition,
    QueueDefinition,
    QueueStorage,
    describe,
    encode_vhost,
    vhost_key,
)
from amqp_server.broker.policies import Policy, choose_policy
from amqp_server.broker.queues.queue import Queue, QueueContext
from amqp_server.broker.queues.types import DEFAULT_TYPE, QUEUE_TYPES
from amqp_server.broker.routing.dead_letter_router import DeadLetterRouter
from amqp_server.broker.routing.delays import Delay
from amqp_server.broker.routing.destination import Binding, Destination
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.routing.routes import Routing
from amqp_server.exchanges.base import RoutingError
from amqp_server.exchanges.registry import DELAYED
from amqp_server.persistence.store import Store
from amqp_server.runtime.scheduler import Scheduler
from amqp_server.wire.errors import not_found, precondition_failed

if TYPE_CHECKING:
    from amqp_server.broker.broker import Broker
    from amqp_server.broker.session import Session

BUILT_IN_EXCHANGES: Final = {
    "": "direct",
    "amq.direct": "direct",
    "amq.fanout": "fanout",
    "amq.headers": "headers",
    "amq.match": "headers",
    "amq.rabbitmq.trace": "topic",
    "amq.topic": "topic",
}


class VirtualHost:
    def __init__(self, broker: Broker, name: str) -> None:
        self.broker = broker
        self.store: Store = broker.store
        self.catalog: Catalog = broker.catalog
        self.scheduler: Scheduler = broker.scheduler
        self.name = name
        self.description = ""
        self.tags: list[str] = []
        self.default_queue_type = DEFAULT_TYPE
        self.limits: dict[str, int] = {}
        self.queues: dict[str, Queue] = {}
        self.policies: dict[str, Policy] = {}
        self.sessions: dict[Session, None] = {}
        self.client_ids: dict[str, Session] = {}  # of one-call subscriptions
        self.routing = Routing(name, broker, broker.other_nodes)
        self.exchanges = self.routing.exchanges
        self.counters = self.routing.counters
        self.queue_context = QueueContext(broker, DeadLetterRouter(self.routing), self.delete_queue)
        for exchange, kind in BUILT_IN_EXCHANGES.items():
            internal = exchange == "amq.rabbitmq.trace"
            self.add_exchange(ExchangeDefinition(name, exchange, kind, internal=internal))

    def describe(self, kind: str, name: str) -> str:
        return describe(kind, name, self.name)

    def save(self) -> None:
        stored = encode_vhost(self.description, self.tags, self.default_queue_type, self.limits)
        self.catalog.define(vhost_key(self.name), stored)

    def exchange(self, name: str) -> Exchange:
        return self.routing.exchange(name)

    def queue(self, name: str) -> Queue:
        queue = self.queues.get(name)
        if queue is None:
            raise not_found(f"no {self.describe('queue', name)}")
        return queue

    def add_exchange(self, definition: ExchangeDefinition, waiting: int | None = None) -> None:
        """`waiting` is the id of the stored backlog of its delayed messages."""
        self.catalog.claim()
        exchange = self.exchanges[definition.name] = Exchange(definition)
        if definition.type == DELAYED:
            backlog = None if waiting is None else self.store.backlogs[waiting]
            exchange.delay = Delay(self.routing, exchange, backlog)
        self.broker.quota.count("exchange", exchange.name, definition.arguments, 1)
        exchange.apply_policy(choose_policy(self.policies.values(), "exchanges", exchange.name))
        if exchange.name not in BUILT_IN_EXCHANGES:
            self.catalog.define(definition.key(), definition.encode(waiting), exchange.durable)
        self.broker.version += 1

    def delete_exchange(self, first: Exchange) -> None:
        self.catalog.claim()
        doomed = [first]
        while doomed:
            exchange = doomed.pop()
            if self.exchanges.pop(exchange.name, None) is not None:
                for binding in list(exchange.bindings.values()):
                    self._unlink(binding)
                doomed.extend(self._unlink_inbound(exchange))
                self.catalog.undefine(exchange.definition.key())
                if isinstance(exchange.delay, Delay):
                    exchange.delay.drop_messages()
                self.broker.quota.count(
                    "exchange", exchange.name, exchange.definition.arguments, -1
                )
        self.broker.version += 1

    def add_queue(self, queue: Queue, owner: Session | None = None) -> None:
        self.queues[queue.name] = queue
        if owner is not None:
            queue.owner = owner
            owner.exclusive_queues[queue.name] = None
        self.routing.addressable[queue.name.encode()] = queue
        self.broker.users.count_queue(queue.definition.creator, 1)
        self.broker.quota.count("queue", queue.name, queue.definition.arguments, 1)
        queue.apply_policy(
            choose_policy(self.policies.values(), queue.type.policy_target, queue.name)
        )
        queue.save()
        self.broker.version += 1

    def delete_queue(self, queue: Queue) -> None:
        self.catalog.claim()
        del self.queues[queue.name]
        del self.routing.addressable[queue.name.encode()]
        self.broker.users.count_queue(queue.definition.creator, -1)
        self.broker.quota.count("queue", queue.name, queue.definition.arguments, -1)
        if queue.owner is not None:
            del queue.owner.exclusive_queues[queue.name]
        for exchange in self._unlink_inbound(queue):
            self.delete_exchange(exchange)
        self.catalog.undefine(queue.definition.key())
        queue.on_deleted()
        self.broker.version += 1

    def bind(self, binding: Binding) -> None:
        source = binding.source
        if binding.identity() in source.bindings:
            return
        self.catalog.claim()
        try:
            source.router.bind(binding.rule)
        except RoutingError as error:
            raise precondition_failed(str(error)) from None
        source.bindings[binding.identity()] = binding
        binding.destination.inbound[binding] = None
        self.broker.quota.count("binding", binding.routing_key, binding.arguments, 1)
        binding.destination.topic_bindings += source.routing_type == "topic"
        self.catalog.define(binding.storage_key(), None, binding.is_durable())
        self.broker.version += 1

    def unbind(self, like: Binding) -> None:
        binding = like.source.bindings.get(like.identity())
        if binding is not None:
            self.catalog.claim()
            self._unlink(binding)
            if self._is_unused(binding.source):
                self.delete_exchange(binding.source)

    def _is_unused(self, exchange: Exchange) -> bool:
        return (
            exchange.definition.auto_delete
            and not exchange.bindings
            and not self.catalog.is_following
        )

    def _unlink(self, binding: Binding) -> None:
        del binding.source.bindings[binding.identity()]
        del binding.destination.inbound[binding]
        self.broker.quota.count("binding", binding.routing_key, binding.arguments, -1)
        binding.destination.topic_bindings -= binding.source.routing_type == "topic"
        binding.source.router.unbind(binding.rule)
        self.catalog.undefine(binding.storage_key(), binding.is_durable())
        self.broker.version += 1

    def _unlink_inbound(self, destination: Destination) -> list[Exchange]:
        """Return the auto-delete exchanges that lost their last binding."""
        unused: list[Exchange] = []
        for binding in list(destination.inbound):
            self._unlink(binding)
            if self._is_unused(binding.source):
                unused.append(binding.source)
        return unused

    def set_policy(self, policy: Policy) -> None:
        definition = {
            "pattern": policy.pattern,
            "definition": policy.definition,
            "priority": policy.priority,
            "apply_to": policy.apply_to,
        }
        self.catalog.define(["policy", self.name, policy.name], definition)
        self.policies[policy.name] = policy
        self._apply_policies()

    def delete_policy(self, name: str) -> None:
        del self.policies[name]
        self.catalog.undefine(["policy", self.name, name])
        self._apply_policies()

    def _apply_policies(self) -> None:
        policies = list(self.policies.values())
        for exchange in self.exchanges.values():
            exchange.apply_policy(choose_policy(policies, "exchanges", exchange.name))
        for queue in self.queues.values():
            policy = choose_policy(policies, queue.type.policy_target, queue.name)
            if policy != queue.policy:
                queue.apply_policy(policy)
        self.broker.version += 1

    def delete_all(self) -> None:
        for queue in list(self.queues.values()):
            self.delete_queue(queue)
        for exchange in list(self.exchanges.values()):
            self.delete_exchange(exchange)
        for client_id, session in list(self.client_ids.items()):
            session.release_client_id(client_id)
        for name in list(self.policies):
            self.delete_policy(name)
        self.catalog.undefine(vhost_key(self.name))


def open_queue(
    vhost: VirtualHost, definition: QueueDefinition, storage: QueueStorage | None = None
) -> Queue:
    """A single node's queue: a new one, or else the one that `storage` tells of."""
    queue = Queue(vhost.queue_context, definition, QUEUE_TYPES[definition.type])
    queue.backend = queue.local = queue.type.open_backend(queue, storage)
    return queue

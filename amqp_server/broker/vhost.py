"""A virtual host: its exchanges, queues, bindings and policies, and how they come and go.

Nothing here asks who is calling; `Session` does. What is deleted loses its name at once. If it has
many bindings, they follow in steps, and the name is reserved until they are gone.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from amqp_server.broker.catalog import Catalog, run_through
from amqp_server.broker.definitions import (
    ExchangeDefinition,
    QueueDefinition,
    QueueStorage,
    describe,
    encode_vhost,
    vhost_key,
)
from amqp_server.broker.policies import Policy
from amqp_server.broker.policy_updates import PolicyUpdates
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
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future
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
_FEW_BINDINGS: Final = 100  # so many are removed in one piece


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
        self.sessions: dict[Session, None] = {}
        self.client_ids: dict[str, Session] = {}  # of one-call subscriptions
        self.routing = Routing(name, broker, broker.other_nodes)
        self.exchanges = self.routing.exchanges
        self.counters = self.routing.counters
        self.policy_updates = PolicyUpdates(broker, self.exchanges, self.queues)
        self.policies: dict[str, Policy] = self.policy_updates.table.by_name
        self.queue_context = QueueContext(broker, DeadLetterRouter(self.routing), self.delete_queue)
        for exchange, kind in BUILT_IN_EXCHANGES.items():
            internal = exchange == "amq.rabbitmq.trace"
            self.add_exchange(ExchangeDefinition(name, exchange, kind, internal=internal))

    def describe(self, kind: str, name: str) -> str:
        return describe(kind, name, self.name)

    def save(self) -> None:
        stored = encode_vhost(self.description, self.tags, self.default_queue_type, self.limits)
        self.catalog.define(vhost_key(self.name), stored)
        self.broker.version += 1

    def rely_on(self, kind: str, name: str) -> None:
        """The change in hand depends on whether that queue or exchange exists."""
        self.catalog.rely_on(kind, self.name, name)

    def has(self, thing: Destination) -> bool:
        """Whether that very queue or exchange still exists."""
        return self.queues.get(thing.name) is thing or self.exchanges.get(thing.name) is thing

    def _note_stored(self, thing: Destination) -> None:
        if thing.durable:
            self.catalog.note_stored(thing.kind, self.name, thing.name)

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
        policy = self.policy_updates.choose("exchanges", definition.name)
        self.add_exchange_under(policy, Exchange(definition), waiting)

    def add_exchange_under(
        self, policy: Policy | None, exchange: Exchange, waiting: int | None = None
    ) -> None:
        definition = exchange.definition
        self.exchanges[exchange.name] = exchange
        if definition.type == DELAYED:
            backlog = None if waiting is None else self.store.backlogs[waiting]
            exchange.delay = Delay(self.routing, exchange, backlog)
        self.broker.quota.count("exchange", exchange.name, definition.arguments, 1)
        exchange.apply_policy(policy)
        if exchange.name not in BUILT_IN_EXCHANGES:
            self.catalog.define(definition.key(), definition.encode(waiting), exchange.durable)
            self._note_stored(exchange)
        self.broker.version += 1

    def delete_exchange(self, exchange: Exchange) -> None:
        self._delete(exchange, self._deleting_exchange(exchange))

    def _deleting_exchange(self, exchange: Exchange) -> Steps:
        if self.has(exchange):
            self._remove_exchange(exchange)
            yield from self._unlinking(exchange)

    def _remove_exchange(self, exchange: Exchange) -> None:
        """Its bindings are left to be unlinked."""
        del self.exchanges[exchange.name]
        self.catalog.undefine(exchange.definition.key(), exchange.durable)
        self._note_stored(exchange)
        if isinstance(exchange.delay, Delay):
            exchange.delay.drop_messages()
        self.broker.quota.count("exchange", exchange.name, exchange.definition.arguments, -1)
        self.broker.version += 1

    def add_queue(self, queue: Queue, owner: Session | None = None) -> None:
        policy = self.policy_updates.choose(queue.type.policy_target, queue.name)
        self.add_queue_under(policy, queue, owner)

    def add_queue_under(self, policy: Policy | None, queue: Queue, owner: Session | None) -> None:
        self.queues[queue.name] = queue
        if owner is not None:
            queue.owner = owner
            owner.exclusive_queues[queue.name] = None
        self.routing.addressable[queue.name.encode()] = queue
        self.broker.users.count_queue(queue.definition.creator, 1)
        self.broker.quota.count("queue", queue.name, queue.definition.arguments, 1)
        queue.apply_policy(policy)
        queue.save()
        self._note_stored(queue)
        self.broker.version += 1

    def delete_queue(self, queue: Queue) -> None:
        self._delete(queue, self.deleting_queue(queue))

    def deleting_queue(self, queue: Queue) -> Steps:
        del self.queues[queue.name]
        del self.routing.addressable[queue.name.encode()]
        self.broker.users.count_queue(queue.definition.creator, -1)
        self.broker.quota.count("queue", queue.name, queue.definition.arguments, -1)
        if queue.owner is not None:
            del queue.owner.exclusive_queues[queue.name]
        self.catalog.undefine(queue.definition.key(), queue.durable)
        self._note_stored(queue)
        queue.on_deleted()
        self.broker.version += 1
        yield from self._unlinking(queue)

    def _delete(self, thing: Destination, steps: Steps) -> None:
        self.catalog.claim()
        if _has_many_bindings(thing):
            self.catalog.spread(steps, thing.durable)
        else:
            run_through(steps)

    def _unlinking(self, deleted: Destination) -> Steps:
        if not _has_many_bindings(deleted):
            self._unlink_all([deleted])
            return
        ended = Future()
        token = self.catalog.reserve(deleted.kind, self.name, deleted.name, ended)
        while (binding := _pop_binding(deleted)) is not None:
            self._unlink_all(self._unlink(binding))
            yield None
        self.catalog.release(token, ended)
        ended.resolve()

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
            self._unlink_all(self._unlink(binding))

    def _unlink_all(self, deleted: list[Destination]) -> None:
        while deleted:
            binding = _pop_binding(deleted[-1])
            if binding is None:
                deleted.pop()
            else:
                deleted.extend(self._unlink(binding))

    def _is_unused(self, exchange: Exchange) -> bool:
        return (
            exchange.definition.auto_delete
            and not exchange.bindings
            and not self.catalog.is_following
            and self.has(exchange)
        )

    def _unlink(self, binding: Binding) -> list[Destination]:
        """An auto-delete exchange goes with its last binding. Return it, to be unlinked in turn."""
        binding.source.bindings.pop(binding.identity(), None)
        binding.destination.inbound.pop(binding, None)
        self.broker.quota.count("binding", binding.routing_key, binding.arguments, -1)
        binding.destination.topic_bindings -= binding.source.routing_type == "topic"
        binding.source.router.unbind(binding.rule)
        self.catalog.undefine(binding.storage_key(), binding.is_durable())
        self.broker.version += 1
        if not self._is_unused(binding.source):
            return []
        self._remove_exchange(binding.source)
        return [binding.source]

    def set_policy(self, policy: Policy) -> None:
        """It comes into force in later turns; see `PolicyUpdates`."""
        self.store_policy(policy)
        self.policy_updates.put([policy])

    def store_policy(self, policy: Policy) -> None:
        definition = {
            "pattern": policy.pattern,
            "definition": policy.definition,
            "priority": policy.priority,
            "apply_to": policy.apply_to,
        }
        self.catalog.define(["policy", self.name, policy.name], definition)

    def delete_policy(self, name: str) -> None:
        self.catalog.undefine(["policy", self.name, name])
        self.policy_updates.remove(name)

    def deleting_all(self, reason: str) -> Steps:
        """The broker has let go of it, so only the sessions that it has can still change it."""
        for session in list(self.sessions):
            session.evict(reason)
            yield None
        for name in list(self.queues):
            if name in self.queues:
                yield from self.deleting_queue(self.queues[name])
            yield None
        for name in list(self.exchanges):
            if name in self.exchanges:
                yield from self._deleting_exchange(self.exchanges[name])
            yield None
        for client_id, session in list(self.client_ids.items()):
            session.release_client_id(client_id)
        for name in list(self.policies):
            self.delete_policy(name)
            yield None
        self.catalog.undefine(vhost_key(self.name))
        self.catalog.note_stored("vhost", self.name)


def _has_many_bindings(thing: Destination) -> bool:
    outbound = len(thing.bindings) if isinstance(thing, Exchange) else 0
    return len(thing.inbound) + outbound > _FEW_BINDINGS


def _pop_binding(thing: Destination) -> Binding | None:
    """Those that lead to it come first, so that messages soon stop coming."""
    if thing.inbound:
        return thing.inbound.popitem()[0]
    return thing.bindings.popitem()[1] if isinstance(thing, Exchange) and thing.bindings else None


def open_queue(
    vhost: VirtualHost, definition: QueueDefinition, storage: QueueStorage | None = None
) -> Queue:
    """A single node's queue: a new one, or else the one that `storage` tells of."""
    queue = Queue(vhost.queue_context, definition, QUEUE_TYPES[definition.type])
    queue.backend = queue.local = queue.type.open_backend(queue, storage)
    return queue

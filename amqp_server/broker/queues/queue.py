"""A queue as clients name it: its definition, policy, bindings and consumers.

Its messages are behind `backend`. In a cluster they can move to another node, while this object
stays the same.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Final

from amqp_server.broker.auth.caller import Caller
from amqp_server.broker.counters import Counters
from amqp_server.broker.definitions import QueueDefinition, Terms
from amqp_server.broker.policies import Policy
from amqp_server.broker.queues.backend import Backend, Deleted, Figures, LocalBackend
from amqp_server.broker.queues.consumers import Consumer, Consumers
from amqp_server.broker.queues.settings import QueueSettings
from amqp_server.broker.routing.dead_letter_router import DeadLetterRouter
from amqp_server.broker.routing.destination import Destination
from amqp_server.broker.routing.receipts import Receipt
from amqp_server.broker.services import Services
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future
from amqp_server.runtime.log_limit import limited_log
from amqp_server.wire.errors import not_found
from amqp_server.wire.properties import Summary

if TYPE_CHECKING:
    from amqp_server.broker.queues.types import QueueType

log: Final = limited_log(__name__)


class QueueContext:
    """What a virtual host hands to each of its queues."""

    def __init__(
        self, services: Services, router: DeadLetterRouter, delete_queue: Callable[[Queue], None]
    ) -> None:
        self.services = services
        self.dead_letter_router = router
        self.delete_queue = delete_queue


class Queue(Destination):
    def __init__(self, context: QueueContext, definition: QueueDefinition, type: QueueType) -> None:
        """The caller then sets `backend`."""
        super().__init__("queue", definition.vhost, definition.name, definition.durable)
        self.context = context
        self.scheduler = context.services.scheduler
        self.definition = definition
        self.type = type
        self.stores_all = type.stores_all or definition.terms is not None
        self.owner: Caller | None = None  # of an exclusive queue
        self.since_ms = self.scheduler.now_ms  # it has had consumers, or had none
        self.is_deleted = False
        self.auto_deletion: Future | None = None  # the last attempt to delete it as unused
        self.policy: Policy | None = None
        self.settings = QueueSettings(type, definition.arguments.values)
        self.counters = Counters()
        self.consumers = Consumers(self.settings.single_active_consumer, type.elects_by_priority)
        self.local: LocalBackend | None = None  # while its messages are served from this node
        self.backend = Backend(self)
        # While deliveries are put back over many turns, it delivers none that would overtake them.
        self.requeued: Future | None = None
        self._requeues = 0
        self.settling: list[Future] = []  # rejections and requeues that take many turns

    def require_existing(self) -> None:
        if self.is_deleted:
            raise not_found(f"no {self.describe()}")

    def is_subscription(self) -> bool:
        """Any durable queue that is bound to a topic exchange counts as one."""
        return self.definition.terms is not None or (self.durable and self.topic_bindings > 0)

    def is_spread(self) -> bool:
        """Whether its messages are on other nodes, so that no batch of our journal covers them."""
        if self.local is None:
            return not isinstance(self.backend, Deleted)
        return self.local.is_mirrored()

    def stores_settlements(self) -> bool:
        """Whether it may. A dead letter can be stored also if its own queue is not durable."""
        return self.durable or self.settings.dead_letter_exchange is not None

    def deletions(self) -> list[Future]:
        """The last attempt to delete it as unused, if there has been one."""
        return [] if self.auto_deletion is None else [self.auto_deletion]

    def figures(self) -> Figures:
        """All zero where its messages are served from another node."""
        return Figures() if self.local is None else self.local.figures()

    def apply_policy(self, policy: Policy | None) -> None:
        self.policy = policy
        self.settings.apply({} if policy is None else policy.definition)
        if self.local is not None:
            self.local.on_settings_changed()

    def set_terms(self, terms: Terms) -> None:
        self.definition = self.definition._replace(terms=terms)
        self.stores_all = True

    def save(self) -> None:
        if self.local is not None:
            self.local.save()

    def publish(self, message: Message, summary: Summary, past_limit: bool) -> Receipt:
        return self.backend.publish(message, summary, past_limit)

    def make_room(self, message: Message) -> bool:
        return self.local is None or self.local.make_room(message)

    def subscribe(self, consumer: Consumer) -> Future:
        """Its errors are raised or are the future's. After the latter, call `unsubscribe`."""
        self.require_existing()
        self.consumers.check_room_for(consumer.exclusive, self.describe())
        self.consumers.check_limits(consumer, self.describe())
        self.consumers.add(consumer)
        if len(self.consumers.all) == 1:
            self._note_presence()
        return self.backend.subscribe(consumer)

    def unsubscribe(self, consumer: Consumer) -> None:
        if not self.is_deleted:
            self.consumers.remove(consumer)
            if not self.consumers.all:
                self._note_presence()
            self.backend.unsubscribe(consumer)

    def _note_presence(self) -> None:
        self.since_ms = self.scheduler.now_ms
        if self.is_subscription():
            self.save()

    def wake(self, consumer: Consumer) -> None:
        """This consumer may have room again."""
        self.consumers.line_up(consumer)
        self.backend.wake(consumer)

    def note_settling(self, settled: Future) -> None:
        self.settling.append(settled)
        settled.when_ready(partial(self._on_settled, settled))

    def _on_settled(self, settled: Future) -> None:
        self.settling.remove(settled)

    def hold_until(self, requeued: Future) -> None:
        self._requeues += 1
        self.requeued = self.requeued or Future()
        requeued.when_ready(self._on_requeued)

    def _on_requeued(self) -> None:
        self._requeues -= 1
        if not self._requeues and self.requeued is not None:
            requeued, self.requeued = self.requeued, None
            requeued.resolve()
            if self.local is not None:
                self.local.on_requeued()

    def on_deleted(self) -> None:
        """Its virtual host has let go of it. Drop the messages and cancel the consumers."""
        if letters := self.figures().dead_letters:
            log.warning(
                "%s is deleted with %d dead letters that couldn't leave", self.describe(), letters
            )
        self.is_deleted = True
        self._drop_messages()
        for consumer in list(self.consumers.all):
            consumer.is_active = False
            consumer.cancelled()
        self.consumers.clear()

    def _drop_messages(self) -> None:
        if self.local is not None:
            self.local.drop_messages()
        self.local, self.backend = None, Deleted(self.describe())

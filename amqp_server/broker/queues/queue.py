"""A queue: a backlog of messages, and the parts that decide what happens to them."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Final

from amqp_server.broker.counters import Counters
from amqp_server.broker.policies import Policy
from amqp_server.broker.queues.consumers import Consumer, Consumers, Delivery
from amqp_server.broker.queues.expiry import MessageExpiry, QueueExpiry
from amqp_server.broker.queues.length_limit import LengthLimit
from amqp_server.broker.queues.outbox import Outbox
from amqp_server.broker.queues.retries import retry_later
from amqp_server.broker.queues.settings import UNLIMITED, QueueSettings
from amqp_server.broker.queues.stalled_settlements import StalledSettlements
from amqp_server.broker.queues.subscriptions import Terms, is_subscription
from amqp_server.broker.routing.destination import ACCEPTED, REFUSED, STORED, Destination
from amqp_server.broker.routing.waiting_room import WaitingRoom
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import NEVER, Message
from amqp_server.runtime.future import Future, resolved
from amqp_server.runtime.scheduler import CHORE_MESSAGES, Scheduler
from amqp_server.wire.errors import not_found, precondition_failed
from amqp_server.wire.properties import NO_TTL, Summary, with_header
from amqp_server.wire.tables import Table, encode_field

if TYPE_CHECKING:
    from amqp_server.broker.session import Session
    from amqp_server.broker.vhost import VirtualHost

_QUORUM_NORMAL_PRIORITY: Final = 4  # a quorum queue has two ranks: above this, and the rest


class Queue(Destination):
    def __init__(
        self,
        vhost: VirtualHost,
        name: str,
        queue_type: str,
        auto_delete: bool,
        arguments: Table,
        backlog: Backlog,
    ) -> None:
        super().__init__("queue", name, backlog.durable)
        self.vhost = vhost
        self.scheduler: Scheduler = vhost.scheduler
        self.type = queue_type
        self.is_quorum = queue_type == "quorum"
        self.stores_all = self.is_quorum
        self.auto_delete = auto_delete
        self.arguments = arguments
        self.backlog = backlog
        self.owner: Session | None = None  # of an exclusive queue
        self.creator = ""  # the user whose limit it counts toward
        self.terms: Terms | None = None  # of a one-call subscription
        self.since_ms = self.scheduler.now_ms  # it has had consumers, or had none
        self.is_deleted = False
        self.term = 0  # in a cluster, goes up when the deliveries so far stop counting
        self.retirement: Future | None = None  # of the last attempt to delete it as unused
        self.policy: Policy | None = None
        self.settings = QueueSettings(queue_type, arguments.values, {})
        self.counters = Counters()
        self.outbox: Outbox | None = None
        self.waiting: WaitingRoom | None = None  # from the first delayed retry on
        self._unsettled: StalledSettlements | None = None
        self.consumers = Consumers(self)
        self.expiry = MessageExpiry(self)
        self.lease = QueueExpiry(self)
        self.limit = LengthLimit(self)

    def describe(self) -> str:
        return self.vhost.describe("queue", self.name)

    def require_existing(self) -> None:
        if self.is_deleted:
            raise not_found(f"no {self.describe()}")

    def apply_policy(self, policy: Policy | None) -> None:
        self.policy = policy
        definition = {} if policy is None else policy.definition
        self.settings = QueueSettings(self.type, self.arguments.values, definition)
        self.lease.renew()
        self.expiry.watch()
        if self.settings.is_limited:  # not at once: in an import, a later policy may outrank this
            self.limit.timer.set_by(self.scheduler.now_ms)

    def publish(self, message: Message, summary: Summary) -> int:
        if self.is_deleted:
            return ACCEPTED
        settings = self.settings
        if self.limit.must_trim:
            self.consumers.run()
        if self.would_refuse(message):
            if settings.overflow == "reject-publish-dlx":
                self.vhost.dead_letters.add(self, message, "maxlen")
            return REFUSED
        return self.accept(message, summary)

    def insist(self, message: Message, summary: Summary) -> int:
        if self.settings.overflow == "reject-publish" and not self.is_deleted:
            return self.accept(message, summary)
        return self.publish(message, summary)

    def accept(self, message: Message, summary: Summary) -> int:
        """Publish, also if the queue is full."""
        ttl_ms = self.settings.ttl_ms
        if summary.ttl_ms != NO_TTL:
            ttl_ms = min(ttl_ms, summary.ttl_ms)
        due_ms = NEVER if ttl_ms == UNLIMITED else self.scheduler.now_ms + ttl_ms
        stored = self._stores(summary)
        seq = self.backlog.put(message, self._rank(summary.priority), stored, due_ms)
        if summary.may_repeat:
            self.backlog.flag_redelivered(seq)
        self.counters.publish += 1
        if ttl_ms == 0:  # it is for a consumer that is waiting now, or for no one
            self.consumers.run()
        self._became_ready(due_ms)
        return STORED if stored else ACCEPTED

    def _stores(self, summary: Summary) -> bool:
        return self.durable and (summary.persistent or self.stores_all)

    def would_refuse(self, message: Message) -> bool:
        return self.settings.is_limited and self.limit.is_full_for(message)

    def require_room(self, message: Message) -> None:
        """Also where it would make room by dropping its head, which would lose that one."""
        self.require_existing()
        for reason in self.vhost.broker.alarms.reasons.values():
            raise precondition_failed(f"the broker is {reason}")
        if self.settings.is_limited and not self.limit.has_room_for(message):
            raise precondition_failed(f"{self.describe()} is full")

    def _rank(self, priority: int) -> int:
        """Always even: the odd rank above is for messages that are back from a delayed retry."""
        if self.is_quorum:
            return 2 if priority > _QUORUM_NORMAL_PRIORITY else 0
        return 2 * min(priority, self.settings.max_priority)

    def _became_ready(self, due_ms: int) -> None:
        if due_ms != NEVER:
            if due_ms <= self.scheduler.now_ms:
                self.expiry.sweep(CHORE_MESSAGES)
            self.expiry.watch()
        if self.settings.is_limited:
            self.limit.make_room()
        self.consumers.offer()

    def count_ready(self) -> int:
        self.expiry.sweep(CHORE_MESSAGES)
        return self.backlog.ready

    def count_unacked(self) -> int:
        return self.backlog.out - self.backlog.damaged

    def count_delayed(self) -> int:
        return 0 if self.waiting is None else self.waiting.backlog.ready

    def count_damaged(self) -> int:
        return sum([each.damaged for each in self.backlogs() if each is not None])

    def count_dead_letters(self) -> int:
        """Those that have yet to reach their next queue, apart from damaged ones."""
        count = 0 if self._unsettled is None else len(self._unsettled.settlements)
        if self.outbox is not None:
            backlog = self.outbox.backlog
            count += backlog.ready + backlog.out - backlog.damaged
        return count

    def read_error(self) -> str | None:
        """Why some of its messages can't be read now."""
        for backlog in self.backlogs():
            if backlog is not None and backlog.read_error is not None:
                return backlog.read_error
        return None

    def when_readable(self, callback: Callable[[], None]) -> None:
        """Call this after `Unreadable`, to try again later."""
        self.vhost.broker.stalls.when_readable(self.backlog, callback)

    def take(self) -> Delivery | None:
        """The first ready message. None can also mean that too many had expired before it.

        Raises `Unreadable` if it can't be read now.
        """
        backlog = self.backlog
        for _ in range(CHORE_MESSAGES):
            if not backlog.ready:
                break
            seq = backlog.first()
            message = backlog.read(seq)
            if message is None:
                continue
            if message.due_ms < self.scheduler.now_ms:
                self.drop(seq, "expired")
                if self.scheduler.has_moved_enough():
                    break
                continue
            redelivered = backlog.take(seq, len(message.body))
            if redelivered and self.settings.counts_returns:
                message = _with_delivery_count(message, backlog.returns_of(seq))
            return Delivery(self, seq, message, redelivered)
        return None

    def get(self) -> Delivery | None:
        """None means that it is empty. Raises `Unreadable`."""
        self.lease.renew()
        delivery = None
        while delivery is None and self.count_ready():
            delivery = self.take()
        return delivery

    # What a client waits for. The queue may be on another node, so these give answers.

    def status(self) -> Future:
        """How many ready messages and consumers it has. Asking counts as using it."""
        self.lease.renew()
        return resolved((self.count_ready(), len(self.consumers.all)))

    def pull(self) -> Future:
        """A delivery or None, and how many messages are left. None with some left means: ask again.

        So no message is taken for a client that has gone while a read kept it waiting.
        """
        try:
            return resolved((self.get(), self.backlog.ready))
        except Unreadable as error:
            self.lease.waiting_gets += 1
            readable = self.vhost.broker.stalls.readable(self.backlog)
            return readable.then(partial(self._after_stalled_pull, self.term, str(error)))

    def _after_stalled_pull(self, term: int, problem: str, is_readable: bool) -> Future:
        self.lease.waiting_gets -= 1
        self.require_existing()
        self.lease.renew()
        if not is_readable and term == self.term:
            raise precondition_failed(f"{self.describe()} has messages, but {problem}")
        return resolved((None, 1))

    def adopt(self, message: Message) -> Future:
        """Take in a message that is being moved, if there is room, and give the final outcome."""
        self.require_room(message)
        return self.vhost.catalog.safe(self.insist(message, Summary(message.header)))

    def empty(self) -> Future:
        """Purge it, and give how many messages went."""
        return self.vhost.catalog.all_synced(self.purge())

    def remove(self, if_unused: bool, if_empty: bool) -> Future:
        """Delete it, and give how many messages went."""
        return self.vhost.catalog.change(lambda: self.delete(if_unused, if_empty))

    def barrier(self) -> Future:
        """Ready once other nodes know of all that was done to it so far."""
        return resolved()

    def is_spread(self) -> bool:
        """Whether its messages are on other nodes, so that one batch of ours can't cover them."""
        return False

    def delete(self, if_unused: bool, if_empty: bool) -> int:
        """Return how many ready, delayed and damaged messages went with it."""
        if self.is_deleted:
            return 0
        count = self.count_ready() + self.count_delayed()
        if if_empty:
            self._require_empty(count)
        count += self.count_damaged()
        if if_unused and self.consumers.all:
            raise precondition_failed(f"{self.describe()} in use")
        self.vhost.delete_queue(self)
        return count

    def _require_empty(self, visible: int) -> None:
        refusal = f"{self.describe()} not empty"
        if visible:
            raise precondition_failed(refusal)
        if damaged := self.count_damaged():
            raise precondition_failed(f"{refusal}: {damaged} messages are set aside as damaged")
        if letters := self.count_dead_letters():
            raise precondition_failed(f"{refusal}: {letters} dead letters have yet to leave")

    def retire(self) -> None:
        """Delete it, unless it has a consumer by the time that can be done."""
        self.retirement = self.vhost.catalog.tidy(self._delete_if_unused)

    def _delete_if_unused(self) -> None:
        if not self.consumers.all:
            self.delete(False, False)

    def ack(self, delivery: Delivery) -> None:
        if not self.is_deleted:
            self.backlog.remove(delivery.seq, delivery.body_bytes, True)

    def reject(self, delivery: Delivery) -> None:
        if not self.is_deleted:
            self._settle(partial(self._bury, delivery.seq, delivery.body_bytes, "rejected"))

    def requeue(self, delivery: Delivery, failed: bool = False) -> None:
        if self.is_deleted:
            return
        if self.settings.counts_returns and not self.vhost.broker.is_stopping:
            returns = self.backlog.returns_of(delivery.seq) + 1
            if returns > self.settings.delivery_limit:
                self._settle(
                    partial(self._bury, delivery.seq, delivery.body_bytes, "delivery_limit")
                )
                return
            delay_ms = self.settings.retry_delay_ms(returns, failed)
            if delay_ms:
                self._settle(partial(retry_later, self, delivery, returns, delay_ms))
                return
            self.backlog.set_returns(delivery.seq, returns)
        self._give_back(delivery.seq, delivery.body_bytes, delivery.due_ms)

    def _settle(self, settlement: Callable[[], None]) -> None:
        """Do what may have to read an out message: now, or else in order once that can be done."""
        unsettled = self._unsettled
        if unsettled is None or not unsettled.settlements:
            try:
                settlement()
                return
            except Unreadable:
                stalls = self.vhost.broker.stalls
                unsettled = self._unsettled = StalledSettlements(
                    self.scheduler, stalls, self.backlog
                )
        unsettled.add(settlement)

    def put_back(self, message: Message, returns: int, due_ms: int, may_repeat: bool) -> None:
        """A message has waited for its retry. It goes ahead of the others of its priority."""
        summary, backlog = Summary(message.header), self.backlog
        seq = backlog.put(message, self._rank(summary.priority) + 1, self._stores(summary), due_ms)
        backlog.set_returns(seq, returns)
        if may_repeat:
            backlog.flag_redelivered(seq)
        if due_ms <= self.scheduler.now_ms:
            self.drop(seq, "expired")
        else:
            backlog.take(seq, len(message.body))  # only so as to flag it as redelivered
            self._give_back(seq, len(message.body), due_ms)

    def take_back(self, delivery: Delivery) -> None:
        """It never reached its consumer."""
        self._give_back(delivery.seq, delivery.body_bytes, delivery.due_ms, False)

    def _give_back(self, seq: int, body_bytes: int, due_ms: int, delivered: bool = True) -> None:
        self.backlog.give_back(seq, body_bytes, due_ms, delivered)
        if due_ms != NEVER:
            self.expiry.watch()
        if self.settings.is_limited:
            self.limit.must_trim = True
            self.scheduler.soon(self.consumers)
        self.consumers.offer()

    def drop(self, seq: int, reason: str) -> None:
        """Dead-letter a ready message. Raises `Unreadable`, and then it stays ready."""
        message = self.backlog.read(seq)
        if message is not None:
            self.backlog.take(seq, len(message.body))
            self._bury(seq, len(message.body), reason)

    def _bury(self, seq: int, body_bytes: int, reason: str) -> None:
        if self.settings.dead_letter_exchange is not None:
            message = self.backlog.read(seq)
            if message is None:
                self.backlog.set_aside(seq, body_bytes)
                return
            self.scheduler.chore_bytes += message.memory_bytes
            self.vhost.dead_letters.add(self, message, reason, self.backlog.may_repeat(seq))
        self.backlog.remove(seq, body_bytes, False)

    def subscribe(self, consumer: Consumer) -> Future:
        """Its errors are raised or are the answer's. After the latter, call `unsubscribe`."""
        self.require_existing()
        self.consumers.check_room_for(consumer.exclusive)
        self.consumers.check_limits(consumer)
        self.consumers.add(consumer)
        if len(self.consumers.all) == 1:
            self._note_presence()
        return resolved()

    def unsubscribe(self, consumer: Consumer) -> None:
        if self.is_deleted:
            return
        self.consumers.remove(consumer)
        if self.consumers.all:
            return
        if self.auto_delete and not self.vhost.broker.is_stopping:
            self.retire()
        else:
            self.lease.renew()
            self._note_presence()

    def _note_presence(self) -> None:
        self.since_ms = self.scheduler.now_ms
        if is_subscription(self):
            self.save()

    def set_terms(self, terms: Terms) -> None:
        self.terms = terms
        self.stores_all = True

    def purge(self) -> int:
        delayed = 0 if self.waiting is None else _purge(self.waiting.backlog)
        return _purge(self.backlog) + delayed

    def storage_key(self) -> list[object]:
        return ["queue", self.vhost.name, self.name]

    def save(self) -> None:
        if self.durable:
            definition = {
                "type": self.type,
                "auto_delete": self.auto_delete,
                "arguments": self.arguments.encoded,
                "creator": self.creator,
                "terms": self.terms,
                "offline_since_ms": None if self.consumers.all else self.since_ms,
                "backlog": self.backlog.id,
                "outbox": None if self.outbox is None else self.outbox.backlog.id,
                "waiting": None if self.waiting is None else self.waiting.backlog.id,
            }
            self.vhost.store.define(self.storage_key(), definition)

    def stop_timers(self) -> None:
        for timer in self.expiry.timer, self.lease.timer, self.limit.timer:
            timer.cancel()
        self.expiry.is_stalled = False
        if self._unsettled is not None:
            self._unsettled.stop()
        if self.outbox is not None:
            self.outbox.stop()
        if self.waiting is not None:
            self.waiting.stop()

    def backlogs(self) -> list[Backlog | None]:
        """Those of its messages, its dead letters and its retries."""
        outbox, waiting = self.outbox, self.waiting
        return [
            self.backlog,
            None if outbox is None else outbox.backlog,
            None if waiting is None else waiting.backlog,
        ]

    def drop_messages(self) -> None:
        for backlog in self.backlogs():
            if backlog is not None:
                self.vhost.store.drop_backlog(backlog)

    def destroy(self) -> None:
        """Drop the messages and cancel the consumers. The virtual host does the rest."""
        self.is_deleted = True
        self.stop_timers()
        self.drop_messages()
        for consumer in list(self.consumers.all):
            consumer.is_active = False
            consumer.cancelled()
        self.consumers.all.clear()


def _purge(backlog: Backlog) -> int:
    backlog.give_back_damaged()
    return backlog.purge()


def _with_delivery_count(message: Message, count: int) -> Message:
    header = with_header(message.header, b"x-delivery-count", encode_field(count))
    return Message(
        message.address, header, message.body, message.time_ms, message.notes, message.due_ms
    )

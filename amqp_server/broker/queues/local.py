"""A queue's messages on this node: a backlog, and the parts that decide what happens to them."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Final

from amqp_server.broker.definitions import QueueStorage
from amqp_server.broker.queues.backend import (
    ACKNOWLEDGE,
    DISCARD,
    FAIL,
    RETURN,
    UNSENT,
    Deleted,
    Delivery,
    Figures,
    LocalBackend,
)
from amqp_server.broker.queues.consumers import Consumer
from amqp_server.broker.queues.dead_letters import DeadLetters
from amqp_server.broker.queues.deletion import check_and_delete
from amqp_server.broker.queues.dispatcher import NO_SEQ, Dispatcher
from amqp_server.broker.queues.expiry import QueueExpiry
from amqp_server.broker.queues.outbox import Outbox
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.retries import Retries, as_retry
from amqp_server.broker.queues.settings import UNLIMITED
from amqp_server.broker.queues.upkeep import Upkeep
from amqp_server.broker.routing.backlog_chore import A_FEW_US, ONE_US
from amqp_server.broker.routing.forward_limits import count_copies
from amqp_server.broker.routing.notes import Notes
from amqp_server.broker.routing.receipts import ACCEPTED, FINAL, REFUSED, STORED, Receipt, when_safe
from amqp_server.broker.routing.waiting_room import WaitingRoom
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import NEVER, Message
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future, all_of, resolved
from amqp_server.wire.errors import precondition_failed
from amqp_server.wire.properties import NO_TTL, Summary

_LAG_US: Final = 30_000  # counted for a publish that leaves its queue too long, to slow its client


class LocalQueue(LocalBackend):
    def __init__(self, queue: Queue, backlog: Backlog) -> None:
        super().__init__(queue)
        self.backlog = backlog
        self.waiting: WaitingRoom | None = None  # from the first delayed retry on
        self._services = queue.context.services
        self._settings = queue.settings
        self._dead_letters = dead_letters = DeadLetters(queue, backlog)
        self._upkeep = Upkeep(queue, backlog, dead_letters)
        self._dispatcher = Dispatcher(self, backlog, dead_letters, self._upkeep)
        self._queue_expiry = QueueExpiry(queue, self._on_unused)
        self._is_read_overdue = False  # a settlement has waited for it in vain

    def _sure_us(self) -> int:
        """How much a publish is sure to expire or drop at once."""
        return 0 if self._services.scheduler.is_fanning_out else A_FEW_US

    # Messages that come in

    def publish(self, message: Message, summary: Summary, past_limit: bool) -> Receipt:
        if self.is_closed:
            return FINAL[ACCEPTED]
        settings = self._settings
        if settings.is_limited and not (past_limit and settings.overflow == "reject-publish"):
            if self._upkeep.limit().must_trim:
                self._upkeep.limit().work(self._sure_us())
            if not self.make_room(message):
                if settings.overflow == "reject-publish-dlx":
                    self._dead_letters.refuse(message)
                return FINAL[REFUSED]
        return FINAL[STORED if self.enqueue(message, summary) else ACCEPTED]

    def enqueue(self, message: Message, summary: Summary) -> bool:
        """Add a message, whatever the limits, and say whether it goes to disk."""
        ttl_ms, now_ms = self._settings.ttl_ms, self._services.scheduler.now_ms
        if summary.ttl_ms != NO_TTL:
            ttl_ms = min(ttl_ms, summary.ttl_ms)
        due_ms = NEVER if ttl_ms == UNLIMITED else now_ms + ttl_ms
        stored = self._stores(summary)
        seq = self.backlog.put(message, self._rank(summary), stored, due_ms)
        if summary.may_repeat:
            self.backlog.flag_redelivered(seq)
        self.queue.counters.publish += 1
        if ttl_ms == 0:  # it is for a consumer that is waiting now, or for no one
            self._dispatcher.serve_now(self._sure_us(), seq)
        if due_ms != NEVER:
            expiry = self._upkeep.expiry()
            if ttl_ms == 0 or expiry.is_lined_up:  # so messages don't come faster than they expire
                expiry.work(self._sure_us())
            expiry.watch()
        if self._settings.is_limited and not self._drain_for(0, 0, self._sure_us()):
            self._trim()
        self._dispatcher.offer()
        return stored

    def _trim(self) -> None:
        limit = self._upkeep.limit()
        limit.trim(self._sure_us())
        if limit.must_trim and limit.is_behind():
            self._services.scheduler.chores.count(_LAG_US)

    def _stores(self, summary: Summary) -> bool:
        return self.queue.durable and (summary.persistent or self.queue.stores_all)

    def _rank(self, summary: Summary) -> int:
        """Always even: the odd rank above is for messages that are back from a delayed retry."""
        return 2 * self.queue.type.rank(summary.priority, self._settings.max_priority)

    def _drain_for(self, more: int, more_bytes: int, sure_us: int = A_FEW_US) -> bool:
        """Serve consumers before anything overflows. Say whether that much more then fits."""
        if not (self._settings.is_limited and self._upkeep.limit().is_exceeded(more, more_bytes)):
            return True
        self._upkeep.expire(sure_us)
        self._dispatcher.serve_now(sure_us, NO_SEQ)
        return not self._upkeep.limit().is_exceeded(more, more_bytes)

    def make_room(self, message: Message) -> bool:
        return self._settings.overflow == "drop-head" or self._drain_for(1, len(message.body))

    def require_room(self, message: Message) -> None:
        """For a move. A queue that would drop its head counts as full too."""
        self.queue.require_existing()
        for reason in self._services.alarms.reasons.values():
            raise precondition_failed(f"the broker is {reason}")
        if not self._drain_for(1, len(message.body)):
            raise precondition_failed(f"{self.queue.describe()} is full")

    def move_in(self, message: Message) -> Future:
        self.require_room(message)
        receipt = self.queue.publish(message, Summary(message.header), True)
        return when_safe(receipt, self._services.catalog)

    # Messages that go out

    def subscribe(self, consumer: Consumer) -> Future:
        self._dispatcher.offer()
        return resolved()

    def unsubscribe(self, consumer: Consumer) -> None:
        self._dispatcher.offer()  # another may have become the single active consumer
        if self.queue.consumers.all:
            return
        if self.queue.definition.auto_delete and not self._services.is_stopping:
            self._on_deserted()
        else:
            self._queue_expiry.renew()

    def wake(self, consumer: Consumer) -> None:
        self._dispatcher.offer()

    def next_delivery(self, is_holder: bool = False) -> Delivery | None:
        """What `get` gives, at once. Raises `Unreadable`.

        After None it is empty, or else ask again after `when_deliverable`. Whoever holds the queue
        with `Queue.hold_until` passes `is_holder` to these, or would wait for itself.
        """
        self._queue_expiry.renew()
        self._upkeep.expire(A_FEW_US)
        if not self.backlog.ready or self._hold(is_holder) is not None:
            return None
        return self._dispatcher.next_delivery(A_FEW_US, NO_SEQ)

    def _hold(self, is_holder: bool) -> Future | None:
        return None if is_holder else self.queue.requeued

    def is_empty(self, is_holder: bool = False) -> bool:
        return not self.backlog.ready and self._hold(is_holder) is None

    def when_deliverable(self, is_holder: bool = False) -> Future:
        """Ready once no message has to be put back or dropped before the next delivery."""
        requeued, chores = self._hold(is_holder), self._services.scheduler.chores
        return self._wait_for(requeued or chores.run(self._clear_head()))

    def _clear_head(self) -> Steps:
        yield None
        try:
            while not self.is_closed and self.backlog.ready:
                if self._dispatcher.clear_head(ONE_US, NO_SEQ) is not None:
                    return
                yield None
        except Unreadable:
            return  # whoever asks again waits for that

    def get(self) -> Future:
        try:
            delivery = self.next_delivery()
        except Unreadable as error:
            readable = self._wait_for(self._services.stalls.readable(self.backlog))
            return readable.then(partial(self._after_stalled_get, str(error)))
        if delivery is None and not self.is_empty():
            return self.when_deliverable().returning((None, 1))
        return resolved((delivery, self.backlog.ready))

    def _after_stalled_get(self, problem: str, is_readable: bool) -> Future:
        self.queue.require_existing()
        if not (is_readable or self.is_closed):
            raise precondition_failed(
                f"{self.queue.describe()} has messages, but {self.backlog.read_error or problem}"
            )
        return resolved((None, 1))

    def _wait_for(self, future: Future) -> Future:
        """The queue is in use while a client waits for this."""
        self._queue_expiry.waiting_clients += 1
        future.when_ready(self._queue_expiry.end_wait)
        return future

    # Messages that come back

    def settle(self, delivery: Delivery, how: int) -> None:
        self._settle(delivery, how, False)

    def _settle(self, delivery: Delivery, how: int, may_wait: bool) -> None:
        """With `may_wait`, a message that moves on may do so in a later turn."""
        seq, body_bytes = delivery.seq, delivery.body_bytes
        if how == ACKNOWLEDGE:
            self.backlog.remove(seq, body_bytes, True)
        elif how == DISCARD:
            drop = partial(self._dead_letters.drop_out, seq, body_bytes, "rejected")
            self._upkeep.in_order(drop, may_wait)
        elif self._counts_as_return(how):
            self._count_return(delivery, how == FAIL, may_wait)
        else:
            self._give_back(seq, body_bytes, delivery.due_ms, how != UNSENT)

    def moves_on(self, delivery: Delivery, how: int) -> bool:
        if self.is_closed:
            return False
        if not self._counts_as_return(how):
            return how == DISCARD and self._dead_letters.has_exchange()
        returns = self.backlog.returns_of(delivery.seq) + 1
        if self._is_past_delivery_limit(returns):
            return self._dead_letters.has_exchange()
        return self._settings.retry_delay_ms(returns, how == FAIL) > 0

    def fetch(self, delivery: Delivery) -> Future | None:
        """While reads fail or are overdue, its settlement waits here and the client goes on."""
        try:
            self.backlog.read(delivery.seq)
        except Unreadable:
            if self.backlog.read_error is None and not self._is_read_overdue:
                readable = self._services.stalls.readable(self.backlog)
                readable.when_ready(partial(self._after_fetch, readable))
                return readable
        return None

    def _after_fetch(self, readable: Future) -> None:
        if not (readable.value or self._is_read_overdue):
            self._is_read_overdue = True
            self._services.stalls.when_readable(self.backlog, self._on_overdue_read)

    def _on_overdue_read(self) -> None:
        self._is_read_overdue = False

    def _counts_as_return(self, how: int) -> bool:
        is_return = how in (RETURN, FAIL)
        return is_return and self._settings.counts_returns and not self._services.is_stopping

    def _is_past_delivery_limit(self, returns: int) -> bool:
        """A node that is cut off may have missed a policy that lifts the limit."""
        return returns > self._settings.delivery_limit and self._services.catalog.is_current()

    def _count_return(self, delivery: Delivery, has_failed: bool, may_wait: bool) -> None:
        seq, body_bytes = delivery.seq, delivery.body_bytes
        returns = self.backlog.returns_of(seq) + 1
        if self._is_past_delivery_limit(returns):
            drop = partial(self._dead_letters.drop_out, seq, body_bytes, "delivery_limit")
            self._upkeep.in_order(drop, may_wait)
        elif delay_ms := self._settings.retry_delay_ms(returns, has_failed):
            retry = partial(self._retry_later, seq, body_bytes, returns, delay_ms)
            self._upkeep.in_order(retry, may_wait)
        else:
            self.backlog.set_returns(seq, returns)
            self._give_back(seq, body_bytes, delivery.due_ms, True)

    def _give_back(self, seq: int, body_bytes: int, due_ms: int, delivered: bool) -> None:
        self.backlog.give_back(seq, body_bytes, due_ms, delivered)
        if due_ms != NEVER:
            self._upkeep.watch_expiry()
        if self._settings.is_limited:
            self._upkeep.limit().trim_soon()
        self._dispatcher.offer()

    def on_requeued(self) -> None:
        self._dispatcher.offer()

    def _retry_later(self, seq: int, body_bytes: int, returns: int, delay_ms: int) -> None:
        """Raises `Unreadable` before it has changed anything."""
        backlog, scheduler = self.backlog, self._services.scheduler
        message = backlog.read(seq)
        if message is None:
            backlog.set_aside(seq, body_bytes)
            return
        message = as_retry(message, returns, scheduler.now_ms + delay_ms)
        count_copies(scheduler.chores, message, 1)
        self.hold(message, backlog.is_durable(seq), backlog.may_repeat(seq))
        backlog.remove(seq, body_bytes, False)

    def hold(self, message: Message, stored: bool, may_repeat: bool) -> None:
        """Keep a message in the waiting room until it is due."""
        if self.waiting is None:
            backlog = self._services.store.open_backlog(self.queue.durable)
            self.waiting = self._make_waiting_room(backlog)
            self.queue.save()
        seq = self.waiting.add(message, stored, message.due_ms)
        if may_repeat:
            self.waiting.backlog.flag_redelivered(seq)

    def _make_waiting_room(self, backlog: Backlog) -> WaitingRoom:
        return Retries(self._services, backlog, self._put_back)

    def _put_back(self, message: Message, may_repeat: bool) -> None:
        """A message has waited for its retry. It goes ahead of the others of its priority."""
        summary, notes, backlog = Summary(message.header), Notes.of(message), self.backlog
        due_ms = notes.expires_ms
        seq = backlog.put(message, self._rank(summary) + 1, self._stores(summary), due_ms)
        backlog.set_returns(seq, notes.returns)
        if may_repeat:
            backlog.flag_redelivered(seq)
        if due_ms <= self._services.scheduler.now_ms and not self._dead_letters.keeps_expired:
            self._dead_letters.drop_ready(seq, "expired")
        else:
            backlog.take(seq, len(message.body))  # only so as to flag it as redelivered
            self._give_back(seq, len(message.body), due_ms, True)

    # The queue as a whole

    def redeclare(self) -> Future:
        self._queue_expiry.renew()
        return self._when_caught_up(self._counts, is_use=True)

    def _counts(self) -> Future:
        if self.is_closed:
            return self.queue.backend.redeclare()
        return resolved((self.backlog.ready, len(self.queue.consumers.all)))

    def _when_caught_up(self, step: Callable[[], Future], is_use: bool) -> Future:
        """The outcome of `step`, once what should have been dropped by now has been."""
        caught_up = self._caught_up()
        if caught_up is None:
            return step()
        return (self._wait_for(caught_up) if is_use else caught_up).then(lambda _: step())

    def _caught_up(self) -> Future | None:
        if not self.queue.settling:
            return self._upkeep.caught_up()
        settled = all_of(list(self.queue.settling))
        return settled.then(lambda _: self._upkeep.caught_up() or resolved())

    def purge(self) -> Future:
        return self._when_caught_up(self._purge_now, is_use=False)

    def _purge_now(self) -> Future:
        if self.is_closed:
            return self.queue.backend.purge()
        delayed = 0 if self.waiting is None else _purge(self.waiting.backlog)
        return self._after_purge(_purge(self.backlog) + delayed)

    def _after_purge(self, count: int) -> Future:
        return self._services.catalog.all_synced(count)

    def flush_dead_letters(self, is_patient: bool = True) -> Future:
        return self._when_caught_up(partial(self._flush_outbox, is_patient), is_use=False)

    def _flush_outbox(self, is_patient: bool) -> Future:
        outbox = self._dead_letters.outbox
        return outbox.flush(is_patient) if outbox is not None and outbox.count() else resolved()

    def delete(self, if_unused: bool, if_empty: bool) -> Future:
        deletion = partial(self._delete_now, if_unused, if_empty)
        return self._when_caught_up(partial(self._after_dead_letters, deletion, True), is_use=True)

    def _delete_now(self, if_unused: bool, if_empty: bool) -> Future:
        if self.is_closed and not self.queue.is_deleted:  # the next leader has the dead letters
            return self.queue.backend.delete(if_unused, if_empty)
        action = partial(check_and_delete, self.queue, if_unused, if_empty)
        return self._services.catalog.change(action)

    def _after_dead_letters(self, deletion: Callable[[], Future], is_patient: bool) -> Future:
        """Let the outbox empty first. No message expires or overflows into it meanwhile."""
        if self._dead_letters.outbox is None:
            return deletion()
        self._dead_letters.pauses += 1
        future = self._flush_outbox(is_patient).then(lambda _: deletion())
        future.when_ready(self._resume_dead_letters)
        return future

    def _resume_dead_letters(self) -> None:
        self._dead_letters.pauses -= 1
        self._upkeep.watch_all()

    def _on_deserted(self) -> None:
        self._queue_expiry.is_deserted = True
        self._on_unused()

    def _on_unused(self) -> None:
        deletion = partial(self._services.catalog.tidy, self._delete_if_unused)
        step = partial(self._after_dead_letters, deletion, False)
        self.queue.auto_deletion = self._when_caught_up(step, is_use=False)

    def _delete_if_unused(self) -> None:
        """No client has asked for this, so it waits for as long as dead letters do."""
        if self.is_closed or not self._queue_expiry.is_over():
            return
        name, vhost = self.queue.name, self.queue.definition.vhost
        self._services.catalog.rely_on("queue", vhost, name)  # an import may still be hiding it
        if self.figures().dead_letters:
            self._queue_expiry.look_again_later()
        else:
            check_and_delete(self.queue, False, False)

    def barrier(self) -> Future:
        return resolved()

    def figures(self) -> Figures:
        figures, backlog, outbox = Figures(), self.backlog, self._dead_letters.outbox
        figures.ready, figures.ready_bytes = backlog.ready, backlog.ready_bytes
        figures.unacked, figures.unacked_bytes = backlog.out - backlog.damaged, backlog.out_bytes
        figures.persistent_bytes = backlog.durable_bytes
        figures.received, figures.acknowledged = backlog.received, backlog.acknowledged
        figures.delayed = 0 if self.waiting is None else self.waiting.backlog.ready
        figures.dead_letters = self._upkeep.count_stalled()
        figures.dead_letters += 0 if outbox is None else outbox.count()
        for each in self.backlogs():
            if each is not None:
                figures.damaged += each.damaged
                figures.read_error = figures.read_error or each.read_error
        return figures

    def on_settings_changed(self) -> None:
        self._queue_expiry.renew()
        self._upkeep.watch_all()

    def backlogs(self) -> list[Backlog | None]:
        """Those of its messages, its dead letters and its retries."""
        outbox, waiting = self._dead_letters.outbox, self.waiting
        return [
            self.backlog,
            None if outbox is None else outbox.backlog,
            None if waiting is None else waiting.backlog,
        ]

    def take_up(self, outbox: Backlog | None, waiting: Backlog | None) -> None:
        """Put stored dead letters and retries to work."""
        if outbox is not None and self._dead_letters.outbox is None:
            self._dead_letters.outbox = Outbox(self.queue, outbox)
        if waiting is not None and self.waiting is None:
            self.waiting = self._make_waiting_room(waiting)

    def on_messages_added(self) -> None:
        """Its backlogs have been given messages by another way than a publish."""
        self._upkeep.watch_expiry()
        self._dispatcher.offer()
        if self._dead_letters.outbox is not None:
            self._dead_letters.outbox.work_soon()
        if self.waiting is not None:
            self.waiting.watch()

    def offline_since_ms(self) -> int | None:
        return None if self.queue.consumers.all else self.queue.since_ms

    def save(self) -> None:
        if self.queue.durable:
            ids = [None if each is None else each.id for each in self.backlogs()]
            storage = QueueStorage(self.offline_since_ms(), self.backlog.id, ids[1], ids[2])
            definition = self.queue.definition
            self._services.store.define(definition.key(), storage.encode(definition))

    def close(self) -> None:
        """Leave the backlogs alone from now on."""
        self.is_closed = True
        self._queue_expiry.stop()
        self._dispatcher.stop(Deleted(self.queue.describe()))
        self._upkeep.stop()
        for part in self._dead_letters.outbox, self.waiting:
            if part is not None:
                part.stop()

    def drop_messages(self) -> None:
        self.close()
        for backlog in self.backlogs():
            if backlog is not None:
                self._services.store.drop_backlog(backlog)


def open_local_queue(queue: Queue, storage: QueueStorage | None) -> LocalQueue:
    store = queue.context.services.store
    if storage is None:
        return LocalQueue(queue, store.open_backlog(queue.durable))
    local = LocalQueue(queue, store.backlogs[storage.backlog])
    others = [
        None if id is None else store.backlogs[id] for id in (storage.outbox, storage.waiting)
    ]
    local.take_up(others[0], others[1])
    queue.since_ms = storage.offline_since_ms or queue.since_ms
    return local


def _purge(backlog: Backlog) -> int:
    backlog.give_back_damaged()
    return backlog.purge()

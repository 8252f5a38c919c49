"""Dead letters that wait with their queue until those they are for have them safe.

That is the at-least-once strategy. In a cluster all dead letters pass through here, because the
way to another node can fail: one may repeat, but never vanishes. So do the publishes that a full
queue refuses faster than they can be sent on, since they have no other place to wait.
"""

# Compiled with mypyc.

from __future__ import annotations

from functools import partial
from typing import Final

from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.backlog_chore import BacklogChore
from amqp_server.broker.routing.deaths import key_before_death
from amqp_server.broker.routing.forward_limits import RETRY_MS, count_copies, has_room_under_way
from amqp_server.broker.routing.receipts import FAILED, NOT_SENT, REFUSED, when_safe
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.message import NEVER, Message
from amqp_server.runtime.future import Future
from amqp_server.runtime.log_limit import limited_log
from amqp_server.runtime.scheduler import Callback
from amqp_server.wire.frames import join_address, routing_key_of
from amqp_server.wire.properties import Summary
from amqp_server.wire.tables import to_bytes

log: Final = limited_log(__name__)
_PATIENCE_MS: Final = 15_000  # long enough for a queue to get another leader


class Outbox(BacklogChore):
    def __init__(self, queue: Queue, backlog: Backlog) -> None:
        super().__init__(queue.context.services, backlog)
        self._queue = queue
        self._paused_until_ms = 0
        self._sent = 0
        self._failing_since_ms = NEVER
        self._has_no_place = False  # the first letter's queues are full, or there is none
        self._flushes: list[tuple[int, bool, Future]] = []  # each waits for `_sent` to get so far
        self.scheduler.chores.start(self)

    def add(self, letter: Message, may_repeat: bool = False) -> None:
        count_copies(self.scheduler.chores, letter, 1)
        stored = self._queue.stores_all or Summary(letter.header).persistent
        seq = self.backlog.put(letter, 0, stored)
        if may_repeat:
            self.backlog.flag_redelivered(seq)
        self.work_soon()

    def count(self) -> int:
        return self.backlog.ready + self.backlog.out - self.backlog.damaged

    def flush(self, is_patient: bool) -> Future:
        """Ready once the letters that are here now have arrived, or can't for the time being.

        With `is_patient`, it waits through a failover of the queue that they are for.
        """
        future = Future()
        self._flushes.append((self._sent + self.count(), is_patient, future))
        self.work_soon()
        return future

    def has_more(self) -> bool:
        backlog = self.backlog
        if self._failing_since_ms != NEVER and backlog.out > backlog.damaged:
            return False  # after a failure one letter goes alone, so that few repeat
        is_paused = self.scheduler.now_ms < self._paused_until_ms
        return backlog.ready > 0 and not is_paused and has_room_under_way(backlog)

    def do_next(self) -> None:
        seq = self.backlog.first()
        letter = self.backlog.read(seq)
        if letter is not None:
            self._send(seq, letter)

    def after_work(self) -> None:
        now_ms = self.scheduler.now_ms
        if self.is_stalled:
            if self.backlog.read_error is not None:
                self._failing_since_ms = min(self._failing_since_ms, now_ms)
            self.work_by(now_ms + RETRY_MS)  # to see whether the flushes have waited long enough
        elif now_ms < self._paused_until_ms:
            self.work_by(self._paused_until_ms)
        self._end_flushes()

    def _end_flushes(self) -> None:
        is_over = self.is_stopped or self._has_no_place or not self.count()
        failing_ms = self._queue.scheduler.now_ms - self._failing_since_ms
        flushes, self._flushes = self._flushes, []
        for sent, is_patient, future in flushes:
            if is_over or sent <= self._sent or failing_ms >= (_PATIENCE_MS if is_patient else 0):
                future.resolve()
            else:
                self._flushes.append((sent, is_patient, future))

    def _readdressed(self, letter: Message, own_key: bytes) -> Message:
        """Use the present dead-letter exchange and key, which may have been corrected."""
        settings = self._queue.settings
        exchange, key = settings.dead_letter_exchange, settings.dead_letter_key
        if exchange is None:
            return letter
        address = join_address(to_bytes(exchange), own_key if key is None else key)
        return Message(address, letter.header, letter.body, letter.time_ms, letter.notes)

    def _send(self, seq: int, stored: Message) -> None:
        queue, body_bytes = self._queue, len(stored.body)
        router = queue.context.dead_letter_router
        letter = self._readdressed(stored, routing_key_of(stored.address))
        destinations = router.route(queue.name, letter)
        if letter.address == stored.address or not destinations:
            destinations = list(dict.fromkeys(destinations + router.noted_route(letter)))
        if not destinations:  # it may bear a dead-letter key that its queue no longer has
            letter = self._readdressed(stored, key_before_death(stored))
            destinations = router.route(queue.name, letter)
        if self._has_no_place and not (destinations or queue.settings.keeps_dead_letters):
            log.warning("%s no longer keeps dead letters that have no route", queue.describe())
        self._has_no_place = queue.settings.keeps_dead_letters and not (
            destinations and all(each.make_room(letter) for each in destinations)
        )
        if self._has_no_place:
            self._pause()
            return
        count_copies(self.scheduler.chores, letter, len(destinations))
        receipt = router.send(queue.name, letter, destinations, self.backlog.take(seq, body_bytes))
        if receipt is NOT_SENT:
            self.backlog.give_back(seq, body_bytes, NEVER, False)
            self._pause()
        elif not receipt.is_accepted_here() or queue.is_spread():
            future = when_safe(receipt, queue.context.services.catalog)
            future.when_ready(partial(self._on_outcome, seq, body_bytes, future))
        else:
            self._on_arrived(seq, body_bytes)

    def _on_outcome(self, seq: int, body_bytes: int, future: Future) -> None:
        if self.is_stopped:
            return
        if future.value & (FAILED | (REFUSED if self._queue.settings.keeps_dead_letters else 0)):
            self.backlog.give_back(seq, body_bytes, NEVER)
            self._pause()
        else:
            self._on_arrived(seq, body_bytes)
        self.work_soon()

    def _on_arrived(self, seq: int, body_bytes: int) -> None:
        self.backlog.remove(seq, body_bytes, False)
        self._sent += 1
        self._failing_since_ms = NEVER

    def _pause(self) -> None:
        now_ms = self._queue.scheduler.now_ms
        self._failing_since_ms = min(self._failing_since_ms, now_ms)
        self._paused_until_ms = now_ms + RETRY_MS

    def stop(self) -> None:
        super().stop()
        self.scheduler.soon(Callback(self._end_flushes))

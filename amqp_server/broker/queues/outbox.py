"""Dead letters that wait with their queue until those they are for have them safe.

That is the at-least-once strategy. In a cluster all dead letters pass through here, because the
way to another node can fail: one may repeat, but never vanishes.
"""

# Compiled with mypyc.

from __future__ import annotations

from functools import partial
from typing import Final

from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.forward_limits import RETRY_MS, has_room_under_way
from amqp_server.broker.routing.receipts import FAILED, NOT_SENT, REFUSED, when_safe
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import NEVER, Message
from amqp_server.runtime.future import Future
from amqp_server.runtime.scheduler import Job, Timer
from amqp_server.wire.frames import join_address, routing_key_of
from amqp_server.wire.properties import Summary
from amqp_server.wire.tables import to_bytes

_PATIENCE_MS: Final = 15_000  # long enough for a queue to get another leader


class Outbox(Job):
    def __init__(self, queue: Queue, backlog: Backlog) -> None:
        super().__init__()
        self.backlog = backlog
        self._queue = queue
        self._paused_until_ms = 0
        self._sent = 0
        self._failing_since_ms = NEVER
        self._has_no_place = False  # the first letter's queues are full, or there is none
        self._flushes: list[tuple[int, bool, Future]] = []  # each waits for `_sent` to get so far
        self._timer = Timer(queue.scheduler, self.run)
        self._timer.set_after(0)

    def add(self, letter: Message, may_repeat: bool = False) -> None:
        queue = self._queue
        letter = queue.context.dead_letter_router.with_route_noted(queue.name, letter)
        stored = queue.stores_all or Summary(letter.header).persistent
        seq = self.backlog.put(letter, 0, stored)
        if may_repeat:
            self.backlog.flag_redelivered(seq)
        self._queue.scheduler.soon(self)

    def count(self) -> int:
        return self.backlog.ready + self.backlog.out - self.backlog.damaged

    def flush(self, is_patient: bool) -> Future:
        """Ready once the letters that are here now have arrived, or can't for the time being.

        With `is_patient`, it waits through a failover of the queue that they are for.
        """
        future = Future()
        self._flushes.append((self._sent + self.count(), is_patient, future))
        self._queue.scheduler.soon(self)
        return future

    def run(self) -> None:
        self._send_some()
        is_over = self._timer.is_stopped or self._has_no_place or not self.count()
        failing_ms = self._queue.scheduler.now_ms - self._failing_since_ms
        flushes, self._flushes = self._flushes, []
        for sent, is_patient, future in flushes:
            if is_over or sent <= self._sent or failing_ms >= (_PATIENCE_MS if is_patient else 0):
                future.resolve()
            else:
                self._flushes.append((sent, is_patient, future))

    def _send_some(self) -> None:
        backlog, scheduler = self.backlog, self._queue.scheduler
        for _ in range(scheduler.chore_budget()):
            if self._timer.is_stopped or not backlog.ready or not has_room_under_way(backlog):
                return
            if self._failing_since_ms != NEVER and backlog.out > backlog.damaged:
                return  # after a failure one letter goes alone, so that few repeat
            if scheduler.now_ms < self._paused_until_ms:
                self._timer.set_by(self._paused_until_ms)
                return
            seq = backlog.first()
            try:
                letter = backlog.read(seq)
            except Unreadable:
                self._queue.context.services.stalls.when_readable(backlog, self.run)
                self._pause()
                return
            if letter is not None:
                scheduler.chore_bytes += len(letter.body)
                self._send(seq, letter)
            if scheduler.has_moved_enough():
                break
        self._timer.set_by(scheduler.next_chore_ms())

    def _readdressed(self, letter: Message) -> Message:
        """Use the present dead-letter exchange, since a wrong one may have been corrected."""
        settings = self._queue.settings
        exchange, key = settings.dead_letter_exchange, settings.dead_letter_key
        if exchange is None:
            return letter
        key = routing_key_of(letter.address) if key is None else key
        address = join_address(to_bytes(exchange), key)
        return Message(address, letter.header, letter.body, letter.time_ms, letter.notes)

    def _send(self, seq: int, stored: Message) -> None:
        queue, body_bytes, letter = self._queue, len(stored.body), self._readdressed(stored)
        router = queue.context.dead_letter_router
        destinations = router.route(queue.name, letter)
        if letter.address == stored.address or not destinations:
            destinations = list(dict.fromkeys(destinations + router.noted_route(letter)))
        self._has_no_place = queue.settings.keeps_dead_letters and not (
            destinations and all(each.make_room(letter) for each in destinations)
        )
        if self._has_no_place:
            self._pause()
            return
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
        if self._timer.is_stopped:
            return
        if future.value & (FAILED | (REFUSED if self._queue.settings.keeps_dead_letters else 0)):
            self.backlog.give_back(seq, body_bytes, NEVER)
            self._pause()
        else:
            self._on_arrived(seq, body_bytes)
        self._queue.scheduler.soon(self)

    def _on_arrived(self, seq: int, body_bytes: int) -> None:
        self.backlog.remove(seq, body_bytes, False)
        self._sent += 1
        self._failing_since_ms = NEVER

    def _pause(self) -> None:
        now_ms = self._queue.scheduler.now_ms
        self._failing_since_ms = min(self._failing_since_ms, now_ms)
        self._paused_until_ms = now_ms + RETRY_MS
        self._timer.set_by(self._paused_until_ms)

    def stop(self) -> None:
        self._timer.stop()
        self._queue.scheduler.soon(self)  # to end the flushes

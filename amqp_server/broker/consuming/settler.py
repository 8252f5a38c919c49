"""Pace one client's settlements, so that many at once take many turns, and keep their order.

An ack or a requeue costs little. A message that *moves on*, as a dead letter or to wait for a
retry, must be read first, and stays in memory until the journal has it. Until its turn comes a
delivery is still out, so a crash or a stop returns it to its queue.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Final

from amqp_server.broker.consuming.pending_settlements import PendingSettlements
from amqp_server.broker.queues.backend import ACKNOWLEDGE, Delivery
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.backlog_chore import A_FEW_US
from amqp_server.broker.services import Services
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future, resolved
from amqp_server.runtime.scheduler import Callback

_NO_WAIT: Final = resolved()  # steps that yield this go on when there is time
_CHEAP_RUN: Final = 32  # so many that don't move on are counted together
_CHEAP_RUN_US: Final = 8
_GRACE_US: Final = 4000  # for so long it goes on adding to what the disk is behind with


class Settler:
    def __init__(self, services: Services) -> None:
        self._scheduler = services.scheduler
        self._pager = services.store.pager
        self._last: Future | None = None
        self._turn_ms = 0
        self._sure_until_us = 0
        self._cheap_left = _CHEAP_RUN
        self._crowding_puts = 0
        self._grace_until_us = 0  # 0 while the disk keeps up

    def unfinished(self) -> Future | None:
        """Ready once all that was given to `run` so far has ended. None if it has."""
        if self._last is not None and self._last.is_ready:
            self._last = None
        return self._last

    def run(self, steps: Steps, refusals: dict[Queue, bool], is_atomic: bool = False) -> Future:
        """The result of `steps`, which begin when the earlier ones have ended, and raise nothing.

        `refusals` has the queues whose messages they reject, and says whether any go back there.
        Those queues are not deleted meanwhile, and the latter deliver nothing.
        """
        earlier, turn = self.unfinished(), _NO_WAIT
        if earlier is not None:  # by way of a job, so that a long line is not a recursion
            turn = Future()
            earlier.when_ready(partial(self._scheduler.soon, Callback(turn.resolve)))
        future = self._last = turn.then(partial(self._begin, steps, is_atomic))
        if not future.is_ready:
            for queue, is_requeue in refusals.items():
                queue.note_settling(future)
                if is_requeue:
                    queue.hold_until(future)
        return future

    def _begin(self, steps: Steps, is_atomic: bool, _earlier: object) -> Future:
        return self._scheduler.chores.run(steps, is_atomic, waits_for_disk=False)

    def obstacle(self, delivery: Delivery, how: int, is_atomic: bool = False) -> Future | None:
        """None if it may be settled now. Otherwise yield this, and then ask again."""
        if how != ACKNOWLEDGE and delivery.source.moves_on(delivery, how):
            if not self._has_time():
                return _NO_WAIT
            if not is_atomic and self._overloads_disk(delivery.queue):
                return self._scheduler.chores.disk_caught_up()
            return delivery.source.fetch(delivery)
        if not self._cheap_left:
            if not self._has_time():
                return _NO_WAIT
            self._scheduler.chores.count(_CHEAP_RUN_US)
            self._cheap_left = _CHEAP_RUN
        self._cheap_left -= 1
        return None

    def _has_time(self) -> bool:
        """Each client gets a little, also in a turn that has none left."""
        scheduler, chores = self._scheduler, self._scheduler.chores
        if self._turn_ms != scheduler.now_ms:
            self._turn_ms, self._sure_until_us = scheduler.now_ms, chores.work_us + A_FEW_US
        return chores.work_us < self._sure_until_us or chores.may_go_on()

    def _overloads_disk(self, queue: Queue) -> bool:
        pager, scheduler = self._pager, self._scheduler
        is_crowding = pager.is_congested and pager.crowding_puts != self._crowding_puts
        if not (is_crowding or (queue.durable and scheduler.journal.is_congested())):
            self._crowding_puts, self._grace_until_us = pager.crowding_puts, 0
            return False
        self._grace_until_us = self._grace_until_us or scheduler.chores.work_us + _GRACE_US
        return scheduler.chores.work_us > self._grace_until_us

    def settle_all(
        self,
        postponed: PendingSettlements,
        settle: Callable[[Delivery, int], None],
        is_atomic: bool,
    ) -> Steps:
        while postponed.deliveries:
            how = postponed.hows[0]
            obstacle = self.obstacle(postponed.deliveries[0], how, is_atomic)
            if obstacle is None:
                settle(postponed.pop(), how)
            else:
                yield obstacle

"""Notice a delivery that a channel hasn't settled within its time."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from amqp_server.broker.consuming.settler import Settler
from amqp_server.broker.consuming.unacked import Unacked
from amqp_server.broker.queues.backend import Delivery
from amqp_server.persistence.message import NEVER
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.scheduler import Scheduler, Timer

_TAGS_A_STEP: Final = 256
_AGAIN_MS: Final = 100


class AckTimeout:
    def __init__(
        self,
        scheduler: Scheduler,
        unacked: Unacked,
        settler: Settler,
        on_timeout: Callable[[int], None],
    ) -> None:
        self.timer = Timer(scheduler, self._on_timer)  # set it by each deadline
        self._scheduler = scheduler
        self._unacked = unacked
        self._settler = settler
        self._on_timeout = on_timeout
        self._is_checking = False

    def _on_timer(self) -> None:
        if self._is_checking:
            self.timer.set_after(_AGAIN_MS)
        else:
            self._scheduler.chores.run(self._check(), waits_for_disk=False)

    def _check(self) -> Steps:
        self._is_checking = True
        first: Delivery | None = None
        first_ms = NEVER
        for count, tag in enumerate(self._unacked.tags(), 1):
            delivery = self._unacked.find(tag)
            if delivery is not None and delivery.deadline_ms < first_ms:
                first, first_ms = delivery, delivery.deadline_ms
            if count % _TAGS_A_STEP == 0:
                yield None
        self._is_checking = False
        if first is not None and not self.timer.is_stopped:
            self._judge(first)

    def _judge(self, first: Delivery) -> None:
        now_ms = self._scheduler.now_ms
        if first.deadline_ms > now_ms:
            self.timer.set_by(first.deadline_ms)
        elif self._unacked.find(first.tag) is None or self._settler.unfinished() is not None:
            self.timer.set_by(now_ms + _AGAIN_MS)  # it has been settled meanwhile, or may yet be
        else:
            self._on_timeout(first.deadline_ms - first.time_ms)

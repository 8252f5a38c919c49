"""Settlements that have been asked for and are made later, as those of a transaction are."""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque

from amqp_server.broker.queues.backend import ACKNOWLEDGE, FAIL, RETURN, Backend, Delivery
from amqp_server.broker.queues.queue import Queue


class PendingSettlements:
    def __init__(self) -> None:
        self.deliveries: deque[Delivery] = deque()
        self.hows: deque[int] = deque()  # one for each of them
        self.sources: set[Backend] = set()  # also of those that have been popped
        self.refusals: dict[Queue, bool] = {}  # see `Settler.run`

    def add(self, delivery: Delivery, how: int) -> None:
        self.deliveries.append(delivery)
        self.hows.append(how)
        self.sources.add(delivery.source)
        if how != ACKNOWLEDGE and not self.refusals.get(delivery.queue):
            self.refusals[delivery.queue] = how in (RETURN, FAIL)

    def pop(self) -> Delivery:
        self.hows.popleft()
        return self.deliveries.popleft()

    def reset(self) -> None:
        """All have been popped."""
        self.sources.clear()
        self.refusals.clear()

    def is_stale(self) -> bool:
        """Whether one of the messages has been made ready again by a change of leader."""
        return any(each.is_closed and not each.queue.is_deleted for each in self.sources)

"""Settlements that have been asked for and are made later, as those of a transaction are."""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque

from amqp_server.broker.queues.backend import FAIL, RETURN, Backend, Delivery


class Postponed:
    def __init__(self) -> None:
        self.deliveries: deque[Delivery] = deque()
        self.hows: deque[int] = deque()  # one for each of them
        self.sources: set[Backend] = set()  # also of those that have been popped
        self.has_requeues = False

    def add(self, delivery: Delivery, how: int) -> None:
        self.deliveries.append(delivery)
        self.hows.append(how)
        self.sources.add(delivery.source)
        self.has_requeues = self.has_requeues or how in (RETURN, FAIL)

    def pop(self) -> Delivery:
        self.hows.popleft()
        return self.deliveries.popleft()

    def reset(self) -> None:
        """All have been popped."""
        self.sources.clear()
        self.has_requeues = False

    def is_stale(self) -> bool:
        """Whether one of the messages has been made ready again by a change of leader."""
        return any(each.is_closed and not each.queue.is_deleted for each in self.sources)

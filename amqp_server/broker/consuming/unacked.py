"""A channel's unsettled deliveries, by delivery tag.

Tags count up and are mostly settled soon, so a list that slides along them does the work of a
dict. What is left behind when it slides goes into a real one.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.broker.queues.backend import Delivery
from amqp_server.wire.errors import precondition_failed

_MIN_WINDOW: Final = 64


class Unacked:
    def __init__(self) -> None:
        self.count = 0
        self._window: list[Delivery | None] = []
        self._first_tag = 1  # of the window's first place
        self._start = 0  # the window is empty before this place
        self._older: dict[int, Delivery] = {}  # in order of tag

    def add(self, delivery: Delivery | None) -> int:
        """Return the next tag. With None it is used up, and nothing is kept."""
        if len(self._window) >= _MIN_WINDOW + 4 * self.count:
            self._slide()
        tag = self._first_tag + len(self._window)
        self._window.append(delivery)
        if delivery is not None:
            delivery.tag = tag
            self.count += 1
        return tag

    def _slide(self) -> None:
        cut = len(self._window) - self.count
        for at in range(self._start, cut):
            delivery = self._window[at]
            if delivery is not None:
                self._older[delivery.tag] = delivery
        self._window = self._window[cut:]
        self._first_tag += cut
        self._start = max(0, self._start - cut)

    def pop(self, tag: int) -> Delivery:
        at = tag - self._first_tag
        delivery: Delivery | None = None
        if at < 0:
            delivery = self._older.pop(tag, None)
        elif at < len(self._window):
            delivery = self._window[at]
            self._window[at] = None
        if delivery is None:
            raise precondition_failed(f"unknown delivery tag {tag}")
        if at == self._start:
            self._start += 1
        self.count -= 1
        return delivery

    def pop_through(self, tag: int) -> list[Delivery]:
        """Those up to `tag`, which must itself be unsettled, oldest first. Tag 0 means all."""
        last = [self.pop(tag)] if tag else []
        end_tag = tag or self._first_tag + len(self._window)
        tags: list[int] = []
        for older in self._older:
            if older >= end_tag:
                break
            tags.append(older)
        end = end_tag - self._first_tag
        for at in range(self._start, end):
            if self._window[at] is not None:
                tags.append(self._first_tag + at)
        popped = [self.pop(each) for each in tags]
        self._start = max(self._start, end)
        return popped + last

    def pop_some(self, tag: int, multiple: bool) -> list[Delivery]:
        return self.pop_through(tag) if multiple else [self.pop(tag)]

    def restore(self, deliveries: list[Delivery]) -> None:
        """Put back some that were popped."""
        for delivery in deliveries:
            at = delivery.tag - self._first_tag
            if at < 0:
                self._older[delivery.tag] = delivery
            else:
                self._window[at] = delivery
                self._start = min(self._start, at)
        self._older = dict(sorted(self._older.items()))
        self.count += len(deliveries)

    def all(self) -> list[Delivery]:
        return [*self._older.values(), *[each for each in self._window if each is not None]]

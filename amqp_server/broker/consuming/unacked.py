"""A channel's unsettled deliveries, by delivery tag.

Tags count up and are mostly settled soon, so a list that slides along them does the work of a
dict. What is left behind when it slides goes into a real one. No call takes long, however many
there are, except `all`.
"""

# Compiled with mypyc.

from __future__ import annotations

import heapq
from collections.abc import Iterator
from itertools import chain
from typing import Final

from amqp_server.broker.queues.backend import Delivery
from amqp_server.wire.errors import ChannelError, precondition_failed

_MIN_WINDOW: Final = 64
_MOST_LEFT_BEHIND: Final = 64  # at a time


class Unacked:
    def __init__(self) -> None:
        self.count = 0
        self._window: list[Delivery | None] = []
        self._first_tag = 1  # of the window's first place
        self._start = 0  # the window is empty before this place
        self._older: dict[int, Delivery] = {}
        self._older_tags: list[int] = []  # a heap, also of some that have left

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
        cut, moved = len(self._window) - self.count, 0
        while self._start < cut:
            delivery = self._window[self._start]
            if delivery is not None:
                if moved == _MOST_LEFT_BEHIND:
                    return
                moved += 1
                self._window[self._start] = None
                self._leave_behind(delivery)
            self._start += 1
        self._window = self._window[cut:]
        self._first_tag += cut
        self._start -= cut

    def _leave_behind(self, delivery: Delivery) -> None:
        if len(self._older_tags) > _MIN_WINDOW + 2 * len(self._older):
            self._older_tags = sorted(self._older)
        self._older[delivery.tag] = delivery
        heapq.heappush(self._older_tags, delivery.tag)

    def last_tag(self) -> int:
        return self._first_tag + len(self._window) - 1

    def find(self, tag: int) -> Delivery | None:
        at = tag - self._first_tag
        delivery = self._window[at] if 0 <= at < len(self._window) else None
        return self._older.get(tag) if delivery is None and self._older else delivery

    def require(self, tag: int) -> None:
        if self.find(tag) is None:
            raise _unknown(tag)

    def pop(self, tag: int) -> Delivery:
        at = tag - self._first_tag
        delivery: Delivery | None = None
        if 0 <= at < len(self._window):
            delivery = self._window[at]
            self._window[at] = None
        if delivery is None:
            delivery = self._older.pop(tag, None)
            if delivery is None:
                raise _unknown(tag)
        elif at == self._start:
            self._start += 1
        self.count -= 1
        return delivery

    def oldest(self) -> Delivery | None:
        window = self._window
        while self._start < len(window) and window[self._start] is None:
            self._start += 1
        first = window[self._start] if self._start < len(window) else None
        if not self._older:
            return first
        tags = self._older_tags
        while tags[0] not in self._older:
            heapq.heappop(tags)
        return self._older[tags[0]] if first is None or tags[0] < first.tag else first

    def restore(self, delivery: Delivery) -> None:
        """Put back one that was popped."""
        at = delivery.tag - self._first_tag
        if at < 0:
            self._leave_behind(delivery)
        else:
            self._window[at] = delivery
            self._start = min(self._start, at)
        self.count += 1

    def tags(self) -> Iterator[int]:
        """All that it has now, and others, in no order. It may change while they are read."""
        window = range(self._first_tag + self._start, self.last_tag() + 1)
        return chain(list(self._older), window)

    def all(self) -> list[Delivery]:
        held = [*self._older.values(), *[each for each in self._window if each is not None]]
        return sorted(held, key=_tag_of) if self._older else held


def _tag_of(delivery: Delivery) -> int:
    return delivery.tag


def _unknown(tag: int) -> ChannelError:
    return precondition_failed(f"unknown delivery tag {tag}")

"""The sequence numbers that a copy has held, or knows to have been settled.

This is the evidence on which other copies are trimmed: a message that a leader has *seen* and
doesn't hold was settled. Of any other, it knows nothing. So a number may be left out, which at
worst repeats a message, but none may be added ahead of the fact.

Numbers come in long runs, which are kept as *spans*: the first number, and the one after the last.
"""

# Compiled with mypyc.

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from typing import Final

from amqp_server.persistence.page import SLOT_BITS, SLOTS, Page

Span = tuple[int, int]

MAX_SPANS: Final = 1024
_HELD: Final = re.compile(rb"[^\0]+")


def held_spans(page: Page) -> list[Span]:
    start = page.seq(0)
    return [(start + run.start(), start + run.end()) for run in _HELD.finditer(page.states)]


def join_spans(spans: list[Span]) -> list[Span]:
    """The same numbers, in spans that are in order and apart."""
    joined: list[Span] = []
    for first, end in sorted(spans):
        if joined and first <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((first, end))
    return joined


class Seen:
    def __init__(self, spans: list[list[int]] | None = None) -> None:
        self.is_changed = False
        self._spans = [(span[0], span[1]) for span in spans or []]  # in order, and apart
        self._added: list[Span] = []
        self._first = self._end = 0  # of the span that is growing

    def note(self, seq: int) -> None:
        if seq != self._end:
            self.add(self._first, self._end)
            self._first = seq
        self._end = seq + 1
        self.is_changed = True

    def add(self, first: int, end: int) -> None:
        if first < end:
            self.is_changed = True
            self._added.append((first, end))
            if len(self._added) > MAX_SPANS:
                self._join()

    def add_held(self, page: Page) -> None:
        for first, end in held_spans(page):
            self.add(first, end)

    def spans(self) -> list[list[int]]:
        self._catch_up()
        return [[first, end] for first, end in self._spans]

    def spans_without(self, seqs: list[int]) -> list[list[int]]:
        """`seqs` must be in order."""
        spans: list[list[int]] = []
        for first, end in self.spans():
            for seq in seqs[bisect_left(seqs, first) : bisect_left(seqs, end)]:
                spans.append([first, seq])
                first = seq + 1
            spans.append([first, end])
        return [span for span in spans if span[0] < span[1]]

    def slots_of(self, number: int) -> bytes:
        """For each slot of that page, 1 if it has been seen."""
        self._catch_up()
        start, slots = number << SLOT_BITS, bytearray(SLOTS)
        at = max(0, bisect_right(self._spans, (start, 0)) - 1)
        while at < len(self._spans) and self._spans[at][0] < start + len(slots):
            first, end = self._spans[at]
            low, high = max(first - start, 0), min(end - start, len(slots))
            if low < high:
                slots[low:high] = b"\1" * (high - low)
            at += 1
        return bytes(slots)

    def _catch_up(self) -> None:
        if self._first < self._end:
            self._added.append((self._first, self._end))
            self._first = self._end
        if self._added:
            self._join()

    def _join(self) -> None:
        joined = join_spans(self._spans + self._added)
        if len(joined) > MAX_SPANS:  # keep the newest, and the longest of the others
            half = MAX_SPANS // 2
            longest = sorted([(first - end, first, end) for first, end in joined[:-half]])[:half]
            joined = sorted([(first, end) for _, first, end in longest]) + joined[-half:]
        self._spans, self._added = joined, []

"""Go once through what a queue held at one moment, over many turns, while it goes on changing."""

from collections.abc import Iterator

from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.message import Message
from amqp_server.persistence.page import READY, SLOT_BITS, SLOT_MASK, Page


def read_if(backlog: Backlog, seq: int, state: int) -> Message | None:
    """The message, provided that it is still `READY`, or still `OUT`. Raises `Unreadable`."""
    page = backlog.pages.get(seq >> SLOT_BITS)
    if page is None or not page.states[seq & SLOT_MASK] & state:
        return None
    return backlog.read(seq)


class Scan:
    """All that it remembers is `spans`, so a caller can keep that and resume another time.

    A span is a rank, the next sequence number to look at, and the first that is too new. Within a
    rank, sequence numbers only rise, so a scan ends however fast the queue is refilled.
    """

    def __init__(self, backlog: Backlog, spans: list[list[int]] | None = None) -> None:
        self._backlog = backlog
        if spans is None:
            ends: dict[int, int] = {}
            for page in backlog.pages.values():
                ends[page.rank] = max(ends.get(page.rank, 0), page.seq(0) + page.count)
            spans = [[rank, 0, ends[rank]] for rank in sorted(ends, reverse=True)]
        self.spans = spans

    def next_page(self) -> Iterator[tuple[int, Message]]:
        """The ready messages of one page, in delivery order. Each is passed once it is yielded.

        After `Unreadable`, the next call goes on with the message that couldn't be read.
        """
        span = self.spans[0]
        page = self._find_page(*span)
        if page is None:
            del self.spans[0]
            return
        end = min(span[2], page.seq(0) + page.count)
        for seq in range(max(span[1], page.seq(0)), end):
            message = read_if(self._backlog, seq, READY)
            span[1] = seq + 1
            if message is not None:
                yield seq, message

    def _find_page(self, rank: int, start: int, end: int) -> Page | None:
        pages = self._backlog.pages
        first, last = start >> SLOT_BITS, (end - 1) >> SLOT_BITS

        def is_ahead(page: Page) -> bool:
            return page.rank == rank and page.ready > 0 and start < page.seq(0) + page.count

        if start >= end:
            return None
        if first in pages and is_ahead(pages[first]):
            return pages[first]
        numbers = [number for number in pages if first < number <= last]
        return next(filter(is_ahead, map(pages.__getitem__, sorted(numbers))), None)

"""Walk a backlog from any depth, by its pages' counts and states alone."""

from collections.abc import Iterator

from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.page import READY, REDELIVERED


def ready_in_line(backlog: Backlog, offset: int) -> Iterator[tuple[int, bool]]:
    """Each ready message after the first `offset`: its sequence number and redelivered flag.

    The backlog must not change meanwhile.
    """
    for page in sorted(backlog.pages.values(), key=lambda page: (-page.rank, page.number)):
        if offset >= page.ready:
            offset -= page.ready
            continue
        slots = [slot for slot in range(page.cursor, page.count) if page.states[slot] & READY]
        for slot in slots[offset:]:
            yield page.seq(slot), bool(page.states[slot] & REDELIVERED)
        offset = 0

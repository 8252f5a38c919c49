"""What must hold of a store between two turns, for tests and for `data check`.

Counts, sizes, due times and the heaps all stand in for messages, so that the broker need not read
them. Here each is held against the messages themselves. No message or summary is changed, apart
from by `mend`.
"""

from collections.abc import Callable, Iterable, Iterator

from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.message import NEVER, Message
from amqp_server.persistence.page import DURABLE, GONE, OUT, READY, SLOTS, Extent, Page
from amqp_server.persistence.pager import unpack_messages
from amqp_server.persistence.store import Store

# The message in each slot of an extent, or None if the extent is damaged.
ReadExtent = Callable[[Backlog, Page, Extent], list[Message | None] | None]


def read_extent(backlog: Backlog, page: Page, extent: Extent) -> list[Message | None] | None:
    return None if extent.is_damaged else unpack_messages(backlog.pager.files.read_now(extent))


def check_store(store: Store) -> list[str]:
    """Describe each invariant that is broken."""
    problems = [
        f"backlog {backlog.id}: {problem}"
        for backlog in store.backlogs.values()
        for problem in BacklogCheck(backlog).problems
    ]
    pages = [page for backlog in store.backlogs.values() for page in backlog.pages.values()]
    held_bytes = sum(page.memory_bytes for page in pages)
    problems += _compare("bytes in memory", store.pager.memory_bytes, held_bytes)
    if {page for page in pages if page.listed} != store.pager.pages.keys():
        problems.append("the pager lists other pages than those that think so")
    if max(store.backlogs, default=0) >= store.next_backlog:
        problems.append("the next backlog's id is in use")
    return problems


def check_owners(store: Store, claims: Iterable[tuple[int, str]]) -> Iterator[str]:
    """Each claim is the id of a backlog, and a description of what keeps its messages there."""
    owners: dict[int, str] = {}
    for id, owner in claims:
        if id not in store.backlogs or not store.backlogs[id].durable:
            yield f"{owner} names backlog {id}, which is not stored"
        elif id in owners:
            yield f"backlog {id} belongs both to {owners[id]} and to {owner}"
        owners[id] = owner


def _compare(what: str, counted: int, found: int) -> list[str]:
    return [] if counted == found else [f"it counts {counted} {what}, and has {found}"]


class BacklogCheck:
    """Making one reads each extent once. Without `exact_sizes`, sizes are only measured."""

    def __init__(
        self, backlog: Backlog, read: ReadExtent = read_extent, exact_sizes: bool = True
    ) -> None:
        self.problems: list[str] = []
        self._backlog = backlog
        self._read = read
        self._exact_sizes = exact_sizes and not backlog.damaged
        self._body_bytes = dict.fromkeys([READY, OUT, DURABLE], 0)  # of those with that flag
        self._late_extents: list[tuple[Page, Extent, int]] = []  # each with its true due time
        self._in_line, self._in_dues = set(backlog._line), set(backlog._dues)
        for page in backlog.pages.values():
            self.problems += [f"page {page.number}: {each}" for each in self._check_page(page)]
        self.problems += self._check_totals()

    def mend(self) -> None:
        """Set the sizes and due times that a snapshot holds. A start works out all the rest."""
        backlog, sizes = self._backlog, self._body_bytes
        backlog.ready_bytes, backlog.durable_bytes = sizes[READY], sizes[DURABLE]
        for page, extent, due_ms in self._late_extents:
            extent.due_ms = due_ms
            backlog.note_due(page, due_ms)

    def _check_totals(self) -> Iterator[str]:
        backlog, pages, sizes = self._backlog, self._backlog.pages.values(), self._body_bytes
        yield from _compare("ready messages", backlog.ready, sum(page.ready for page in pages))
        yield from _compare("messages out", backlog.out, sum(p.live - p.ready for p in pages))
        if backlog.damaged > backlog.out:
            yield "more messages are set aside than are out"
        if max(backlog.pages, default=-1) >= backlog.next_page:
            yield "the next page's number is in use"
        if self._exact_sizes:
            yield from _compare("ready bytes", backlog.ready_bytes, sizes[READY])
            yield from _compare("bytes out", backlog.out_bytes, sizes[OUT])
            yield from _compare("durable bytes", backlog.durable_bytes, sizes[DURABLE])

    def _check_page(self, page: Page) -> Iterator[str]:
        if flaws := list(_check_layout(page)):  # its slots can't be looked up
            self._exact_sizes = False
            yield from flaws
            return
        yield from _check_counts(page)
        if page.ready and not (page.in_line and (-page.rank, page.number) in self._in_line):
            yield "it has ready messages, and is not in line"
        messages = {slot: each for slot, each in enumerate(page.messages, page.base) if each}
        if any(page.states[slot] == GONE for slot in messages):
            yield "a message that is gone is still in memory"
        owed = {slot for slot, state in enumerate(page.states) if state != GONE}
        kept = {slot for slot in messages if slot >= page.saved}
        for extent in filter(page.live_in, page.extents):
            saved = self._read(self._backlog, page, extent)
            if saved is None:
                self._exact_sizes = False
                kept.update(range(extent.first, extent.end))
                continue
            live = {at: it for at, it in enumerate(saved, extent.first) if it and at in owed}
            yield from self._check_extent(page, extent, live.values())
            kept.update(live)
            messages |= live
        if owed - kept:
            yield f"{len(owed - kept)} messages are neither in an extent nor waiting to be saved"
        yield from self._check_messages(page, messages)

    def _check_extent(self, page: Page, extent: Extent, live: Iterable[Message]) -> Iterator[str]:
        due_ms = min((message.due_ms for message in live), default=NEVER)
        if due_ms < extent.due_ms:
            self._late_extents.append((page, extent, due_ms))
            yield f"a message is due before the extent from slot {extent.first} says"

    def _check_messages(self, page: Page, messages: dict[int, Message]) -> Iterator[str]:
        due_ms = NEVER
        for slot, message in messages.items():
            for flag in self._body_bytes:
                self._body_bytes[flag] += len(message.body) if page.states[slot] & flag else 0
            if page.states[slot] & READY:
                due_ms = min(due_ms, message.due_ms)
        if due_ms < page.due_ms:
            yield "a message is due before the page says"
        elif due_ms < self._backlog.due_ms:
            yield "a message is due before the backlog says"
        elif due_ms != NEVER and (page.due_ms, page.number) not in self._in_dues:
            yield "a message will fall due, and the backlog won't look here"


def _check_layout(page: Page) -> Iterator[str]:
    if not len(page.states) == page.count == page.base + len(page.messages) <= SLOTS:
        yield "its states, its messages and its count differ in length"
    edges = [0, *(edge for each in page.extents for edge in (each.first, each.end))]
    edges += [page.saved, page.count]
    if edges != sorted(edges):
        yield "its extents overlap, are out of order, or reach past what is saved"


def _check_counts(page: Page) -> Iterator[str]:
    live = [state for state in page.states if state != GONE]
    if any(state & (READY | OUT) not in (READY, OUT) for state in live):
        yield "a message is neither ready nor out, or both"
    yield from _compare("messages", page.live, len(live))
    yield from _compare("ready messages", page.ready, sum(1 for s in live if s & READY))
    yield from _compare("durable messages", page.durable, sum(1 for s in live if s & DURABLE))
    held_bytes = sum(message.memory_bytes for message in page.messages if message)
    yield from _compare("bytes in memory", page.memory_bytes, held_bytes)
    if held_bytes and not page.listed:
        yield "it holds messages in memory, and the pager doesn't know"
    if any(state & READY for state in page.states[: page.cursor]):
        yield "a ready message lies before its cursor"

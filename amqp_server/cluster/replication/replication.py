"""Keep a queue's mirrors in step with its leader. A pure state machine: no socket, file or clock.

The leader numbers its batches of records, and a batch is *committed* once the leader and every
required mirror have synced it. Required are those in the in-sync set, those in a change of it
that is under way, and those about to join it.

Messages never change and their numbers are never reused, so copies can only differ in which
messages they hold. A *session* with a mirror therefore needs no log and truncates nothing:

    leader  START ->              live batches ... what it lacks ... what is settled ->
    mirror        <- INVENTORY    <- HOLDING, after each sync

A mirror gets all that it lacks before it drops anything, and drops only what the leader has seen
and no longer holds. So one that is in sync stays so throughout, and a new leader can confirm at
once. What the leader has never seen, the mirror offers to it; see `offers`.

A *spare* is a copy that is neither in sync nor wanted. It is discarded only once the queue has
all its copies in sync without it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple, Protocol

from amqp_server.cluster.links.messages import DISCARD, RECORDS, START
from amqp_server.cluster.placement import Placement

Records = list[Any]
Chunk = tuple[Records, int]  # with their size
Send = Callable[[str, list[Any], int], None]  # disk, message without the queue's id, about its size

NO_MORE: Final[Chunk] = ([], -1)  # stands for the end of a series of chunks

GRACE_TICKS: Final = 4  # for a broken link to a mirror that seems to be running
STRANDED_TICKS: Final = 12  # before a leader that needs a mirror and reaches none gives way
STALL_TICKS: Final = 24  # before one is dropped for not answering
MAX_LAG_BYTES: Final = 32 * 1024 * 1024  # of one that is catching up; then confirms wait for it


class Differences(Protocol):
    """What the leader held when a session began, against a mirror's inventory."""

    def chunks(self, inventory: Any) -> Iterator[Chunk | None]:
        """First the messages that it lacks, then removals.

        None means that the next can't be read now.
        """


class Surroundings(NamedTuple):
    linked: dict[str, int]  # the incarnations that can be reached
    live: dict[str, int]  # those that have a lease, and are not evidently gone
    wanted: list[str]  # where copies should be
    heirs: list[str]  # to hand over to, if this node should stop leading
    ailing: list[str]  # not wanted for now, but they keep their copies until they are well
    is_hung: bool = False  # this node's disk, so that it can't wait for its own syncs


class MirrorSession:
    def __init__(self, number: int, incarnation: int, differences: Differences) -> None:
        self.number = number
        self.incarnation = incarnation
        self.differences = differences
        self.chunks: Iterator[Chunk | None] | None = None
        self.is_gapless = False  # the mirror had all earlier batches when this began
        self.has_sent_all = False
        self.is_complete = False  # it has synced all of that
        self.sent_bytes = 0
        self.held_bytes = 0
        self.chunk_end_bytes = 0
        self.copied_bytes = 0
        self.silent_ticks = 0

    def is_owed_an_answer(self) -> bool:
        has_no_inventory = self.chunks is None and not self.has_sent_all
        return has_no_inventory or self.held_bytes < self.sent_bytes


class Leader:
    """The caller passes on what happens, calls `review`, and carries out `proposal`."""

    def __init__(
        self,
        disk: str,
        incarnation: int,
        placement: Placement,
        min_copies: int,
        send: Send,
        begin_session: Callable[[], tuple[int, Differences]],
        seen: Callable[[], object],
    ) -> None:
        self.placement = placement
        self.proposal: Placement | None = None  # to be tried until a new revision is seen
        self.index = 0
        self.committed = 0
        self.sessions: dict[str, MirrorSession] = {}
        self.is_leaving = False  # it must accept no more publishes
        self.min_copies = min_copies
        self.copies_wanted = min_copies  # also on nodes that are away
        self.spares: set[str] = set()
        self._disk = disk
        self._incarnation = incarnation
        self._send = send
        self._begin_session = begin_session
        self._seen = seen
        self._synced = 0
        self._adoption_index = 0  # of the last batch with messages that another copy offered
        self._held = dict.fromkeys(placement.in_sync, 0)  # the index that each has all of
        self._away_ticks: dict[str, int] = {}
        self._rest_ticks: dict[str, int] = {}  # until one that stalled is tried again
        self._last_index = 0  # before leaving

    def _members(self) -> set[str]:
        proposed = {} if self.proposal is None else self.proposal.in_sync
        return {disk for disk in [*self.placement.in_sync, *proposed] if disk != self._disk}

    def is_alone(self) -> bool:
        """Whether this node's own sync is all that a confirm needs."""
        return self.min_copies == 1 and not self.sessions and not self._members()

    def can_commit(self) -> bool:
        return 1 + len(self.sessions.keys() & self.placement.in_sync.keys()) >= self.min_copies

    def append(self, records: Records, size_bytes: int) -> int:
        """Send a batch that the leader has applied, and return its index."""
        self.index += 1
        for disk, session in self.sessions.items():
            self._send_records(disk, session, records, size_bytes)
        return self.index

    def _send_records(
        self, disk: str, session: MirrorSession, records: Records, size_bytes: int
    ) -> None:
        session.sent_bytes += size_bytes + 1
        place = [session.number, self.index, session.sent_bytes, session.has_sent_all]
        self._send(disk, [RECORDS, *place, records], size_bytes)

    def on_synced(self, index: int) -> None:
        self._synced = max(self._synced, index)
        self._commit()

    def _commit(self) -> None:
        index = self._synced if len(self.placement.in_sync) >= self.min_copies else 0
        for disk in self._members():
            index = min(index, self._held.get(disk, 0))
        for disk, session in self.sessions.items():
            if session.is_complete:
                index = min(index, self._held[disk])
            elif session.sent_bytes - session.held_bytes > MAX_LAG_BYTES:
                index = 0
        self.committed = max(self.committed, index)

    def on_inventory(self, disk: str, number: int, inventory: Any) -> None:
        session = self.sessions.get(disk)
        if session is not None and session.number == number:
            session.chunks = session.differences.chunks(inventory)
            session.silent_ticks = 0

    def copy_more(self, disk: str) -> None:
        """Send a mirror's next chunk if it has the last. All changes must have been appended."""
        session = self.sessions.get(disk)
        if session is None or session.chunks is None:
            return
        if session.held_bytes < session.chunk_end_bytes:
            return
        chunk = next(session.chunks, NO_MORE)
        if chunk is None:
            return
        records, size_bytes = chunk
        if chunk == NO_MORE:
            session.chunks, session.has_sent_all, size_bytes = None, True, 0
        self._send_records(disk, session, records, size_bytes)
        session.chunk_end_bytes = session.sent_bytes
        session.copied_bytes += size_bytes

    def on_holding(
        self, disk: str, number: int, index: int, total_bytes: int, is_complete: bool
    ) -> None:
        """The answer to a batch that needed no sync can overtake that to an earlier one."""
        session = self.sessions.get(disk)
        if session is None or session.number != number or total_bytes < session.held_bytes:
            return
        session.held_bytes, session.is_complete, session.silent_ticks = total_bytes, is_complete, 0
        if is_complete or session.is_gapless:
            self._held[disk] = index
        self._commit()

    def on_link_lost(self, disk: str) -> None:
        self.sessions.pop(disk, None)
        self._commit()

    def on_placement(self, placement: Placement) -> None:
        """A later revision of the same epoch. It settles the proposal, one way or the other."""
        self.placement, self.proposal = placement, None
        self._commit()

    def on_spare(self, disk: str) -> None:
        """That node has a copy, and isn't in the set. A review decides whether it is needed."""
        self.spares.add(disk)

    def on_adoption(self) -> None:
        """The last batch has messages from another copy, which must stay until they are safe."""
        self._adoption_index = self.index

    def _dismiss_spares(self, around: Surroundings) -> None:
        needed = self._members().union(around.wanted)
        for disk in sorted(self.sessions.keys() - needed):
            del self.sessions[disk]
            self.spares.add(disk)
        self.spares -= needed
        for disk in sorted(self.spares):
            self._held.pop(disk, None)
            if disk not in around.ailing and self._can_do_without_spares(around):
                self.spares.remove(disk)
                self._send(disk, [DISCARD, self.placement.epoch, self._seen()], 0)

    def _can_do_without_spares(self, around: Surroundings) -> bool:
        level = {self._disk, *[disk for disk in self.placement.in_sync if self._is_level(disk)]}
        has_all_copies = len(level) >= self.copies_wanted and level.issuperset(around.wanted)
        return has_all_copies and self.committed >= self._adoption_index

    def is_resting(self, disk: str) -> bool:
        return disk in self._rest_ticks

    def tick(self) -> None:
        self._away_ticks = {
            disk: self._away_ticks.get(disk, 0) + 1
            for disk in self._members()
            if disk not in self.sessions
        }
        self._rest_ticks = {disk: left - 1 for disk, left in self._rest_ticks.items() if left > 1}
        for disk, session in list(self.sessions.items()):
            session.silent_ticks = session.silent_ticks + 1 if session.is_owed_an_answer() else 0
            if session.silent_ticks > STALL_TICKS:
                self._away_ticks[disk] = GRACE_TICKS
                self._rest_ticks[disk] = STALL_TICKS
                self.on_link_lost(disk)

    def is_at_rest(self) -> bool:
        """Whether it needs no ticks until something happens."""
        sessions = self.sessions.values()
        return (
            self.committed == self.index
            and not (self.proposal or self.is_leaving or self._rest_ticks)
            and self._members() == self.sessions.keys()
            and all(each.is_complete and not each.is_owed_an_answer() for each in sessions)
        )

    def review(self, around: Surroundings) -> None:
        members = self._members()
        self._dismiss_spares(around)
        for disk in sorted(members.union(around.wanted)):
            is_idle = disk not in self.sessions and disk not in self._rest_ticks
            if is_idle and disk in around.linked:
                self._start(disk, around.linked[disk], disk in members)
        if self.proposal is None:
            self.proposal = (
                self._new_set(around) or self._handover(around) or self._abdication(around)
            )
        self._commit()

    def _start(self, disk: str, incarnation: int, is_member: bool) -> None:
        number, differences = self._begin_session()
        session = self.sessions[disk] = MirrorSession(number, incarnation, differences)
        session.is_gapless = is_member and self._held.get(disk) == self.index
        self._send(disk, [START, number, self.placement, self._seen()], 0)

    def _is_level(self, disk: str) -> bool:
        session = self.sessions.get(disk)
        return session is not None and session.is_complete and self._held[disk] >= self.committed

    def _new_set(self, around: Surroundings) -> Placement | None:
        placement = self.placement
        in_sync = dict(placement.in_sync)
        for disk, session in self.sessions.items():
            if self._is_level(disk):
                in_sync[disk] = session.incarnation
        has_all_wanted = all(disk in in_sync for disk in around.wanted)
        for disk in sorted(in_sync):
            is_late = disk not in around.live or self._away_ticks.get(disk, 0) >= GRACE_TICKS
            is_lost = disk not in self.sessions and is_late
            is_extra = has_all_wanted and disk in around.linked and disk not in around.wanted
            if (is_lost or is_extra) and disk != self._disk and len(in_sync) > self.min_copies:
                del in_sync[disk]
        if in_sync == placement.in_sync:
            return None
        in_sync[self._disk] = self._incarnation
        return Placement(placement.revision, placement.epoch, self._disk, in_sync)

    def _handover(self, around: Surroundings) -> Placement | None:
        placement, heirs = self.placement, around.heirs
        ready = [disk for disk in heirs if disk in placement.in_sync and self._is_level(disk)]
        if around.is_hung and not ready:  # it may be unable to read what they lack
            ready = [
                disk for disk in heirs if around.live.get(disk) == placement.in_sync.get(disk, -1)
            ]
        if ready and not self.is_leaving:
            self._last_index = self.index
        self.is_leaving = len(ready) > 0
        if not ready or (self.committed < self._last_index and not around.is_hung):
            return None
        in_sync = dict(placement.in_sync)
        if around.is_hung and len(in_sync) > self.min_copies:
            del in_sync[self._disk]
        return Placement(placement.revision, placement.epoch + 1, ready[0], in_sync)

    def _abdication(self, around: Surroundings) -> Placement | None:
        """Cut off from all other nodes, it can confirm nothing, while they may reach each other."""
        placement = self.placement
        if self.min_copies == 1 or around.linked:
            return None
        for disk in sorted(self._members()):
            is_complete = around.live.get(disk) == placement.in_sync[disk]
            if is_complete and self._away_ticks.get(disk, 0) >= STRANDED_TICKS:
                return Placement(placement.revision, placement.epoch + 1, disk, placement.in_sync)
        return None

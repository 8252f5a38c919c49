"""Send each change of a queue that this node leads to its mirrors, and say when all have it."""

# Compiled with mypyc.

from __future__ import annotations

import logging
import secrets
from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from amqp_server.broker.routing.receipts import ACCEPTED, FAILED
from amqp_server.cluster.links.messages import COMPARE, RECORDS
from amqp_server.cluster.placement import first_page
from amqp_server.cluster.replication.copies import CONSUMED, MESSAGES, Copy, Recorder
from amqp_server.cluster.replication.differences import CopyDifferences
from amqp_server.cluster.replication.due_times import shifted_records
from amqp_server.cluster.replication.replication import (
    Differences,
    Leader,
    Records,
    Send,
    Surroundings,
)
from amqp_server.runtime.future import Future, resolved
from amqp_server.runtime.scheduler import Job

if TYPE_CHECKING:
    from amqp_server.cluster.queues.queue import ClusterQueue
    from amqp_server.cluster.queues.roles import Roles

log: Final = logging.getLogger(__name__)

PATIENCE_TICKS: Final = 48  # for a commit, before its publishes are nacked


class _OwnSync(Job):
    """A wait for this node's disk alone, which fails if that hangs."""

    def __init__(self) -> None:
        super().__init__()
        self.future = Future()

    def run(self) -> None:
        self.future.resolve(ACCEPTED)

    def on_sync_overdue(self) -> None:
        self.future.resolve(FAILED)


def _send(roles: Roles, queue_id: str, disk: str, message: list[Any], size_bytes: int) -> None:
    peer = roles.peers.linked.get(disk)
    if peer is not None:
        if message[0] == RECORDS:
            message[-1] = shifted_records(message[-1], roles.peers.clock_offsets[disk])
        peer.send([message[0], queue_id, *message[1:]], size_bytes)


def _begin(roles: Roles, copy: Copy) -> tuple[int, Differences]:
    return next(roles.session_numbers), CopyDifferences(copy)


class Replicator(Job):
    def __init__(self, roles: Roles, queue: ClusterQueue, copy: Copy) -> None:
        super().__init__()
        me, placement = roles.members.me, queue.placement
        self.queue = queue
        self.is_recording = False  # it has mirrors, or needs them
        self.can_commit = True
        self._send: Send = partial(_send, roles, queue.id)  # a method would make a cycle
        hooks = self._send, partial(_begin, roles, copy), copy.seen_spans
        self.machine = Leader(me.disk, me.incarnation, placement, queue.rule().min_copies, *hooks)
        self._roles = roles
        self._copy = copy
        salt = secrets.token_hex(8)
        self._first_page = first_page(placement, salt, me.incarnation, copy.next_page())
        self._has_logged_damage = False
        self._to_compare: set[str] = set()  # the copies to ask for what this one lacks
        self._records: list[object] = []
        self._records_bytes = 0
        self._forming: Future | None = None
        self._uncommitted: deque[tuple[int, Future]] = deque()
        self._stuck_ticks = 0
        self._is_stopped = False

    def stop(self) -> None:
        self._is_stopped = True
        self._fail_uncommitted()
        if self._forming is not None:
            self._forming.resolve(FAILED)

    def set_taps(self) -> None:
        copy = self._copy
        copy.number_from(self._first_page)
        for role, backlog in copy.present():
            recorder = Recorder(role, backlog, copy.seen[role], self._record, self._on_damage)
            backlog.tap = recorder if self.is_recording else None

    def _on_damage(self) -> None:
        if not self._has_logged_damage:
            self._has_logged_damage = True
            what = "%s is damaged here, and asks its other copies for the messages it can't read"
            log.warning(what, self.queue.describe())
        self._to_compare.update(self.machine.sessions, self.machine.spares)
        self._roles.review_soon(self.queue)

    def on_spare(self, disk: str) -> None:
        self.machine.on_spare(disk)
        if disk not in self.machine.sessions:
            self._to_compare.add(disk)
        self._roles.review_soon(self.queue)

    def _compare(self) -> None:
        """A spare that the review has just discarded offers its messages anyway."""
        machine, disks, self._to_compare = self.machine, self._to_compare, set()
        for disk in sorted(disks):
            if disk in machine.sessions or disk in machine.spares:
                self._send(disk, [COMPARE, machine.placement.epoch, self._copy.seen_spans()], 0)

    def _record(self, record: object, size_bytes: int) -> None:
        self._records.append(record)
        self._records_bytes += size_bytes
        self.queue.scheduler.soon(self)

    def safe(self) -> Future:
        """`ACCEPTED` once every copy has all changes so far, or else `FAILED`."""
        if not self.is_recording:
            return self._synced_here()
        if self._forming is None:
            self._forming = Future()
            self.queue.scheduler.soon(self)
        return self._forming

    def _synced_here(self) -> Future:
        scheduler = self.queue.scheduler
        position = scheduler.journal.position()
        if position <= scheduler.journal.synced:
            return resolved(ACCEPTED)
        sync = _OwnSync()
        scheduler.after_sync(position, sync)
        return sync.future

    def run(self) -> None:
        """Send what this turn has changed."""
        forming, records = self._forming, self._records
        if self._is_stopped or not (records or forming is not None):
            return
        index = self.machine.index
        if records:
            index = self.machine.append(records, self._records_bytes)
            self._records, self._records_bytes = [], 0
        if forming is not None:
            self._forming = None
            self._uncommitted.append((index, forming))
        self._roles.watched[self.queue] = None
        self.queue.vhost.catalog.all_synced().when_ready(partial(self._on_synced, index))

    def _on_synced(self, index: int) -> None:
        self.machine.on_synced(index)
        self._answer_committed()

    def _answer_committed(self) -> None:
        while self._uncommitted and self._uncommitted[0][0] <= self.machine.committed:
            self._stuck_ticks = 0
            self._uncommitted.popleft()[1].resolve(ACCEPTED)
        if self.machine.is_leaving:
            self._roles.review_soon(self.queue)

    def _fail_uncommitted(self) -> None:
        self._stuck_ticks = 0
        while self._uncommitted:
            self._uncommitted.popleft()[1].resolve(FAILED)

    def on_inventory(self, disk: str, message: list[Any]) -> None:
        self.machine.on_inventory(disk, message[2], message[3])
        self._copy_more(disk)

    def on_holding(self, disk: str, message: list[Any]) -> None:
        session = self.machine.sessions.get(disk)
        if session is None:
            return
        was_complete = session.is_complete
        self.machine.on_holding(disk, message[2], message[3], message[4], message[5])
        self._answer_committed()
        if not was_complete:
            self._copy_more(disk)
        if session.is_complete and not (was_complete and disk in self.machine.placement.in_sync):
            self._roles.review_soon(self.queue)

    def _copy_more(self, disk: str) -> None:
        peer = self._roles.peers.linked.get(disk)
        if peer is not None and not peer.is_full() and not self._is_stopped:
            self.run()
            self.machine.copy_more(disk)
            stalls = self.queue.context.services.stalls
            stalls.when_any_readable(self._copy.backlogs, self._copy_more_to_all)

    def _copy_more_to_all(self) -> None:
        for disk in list(self.machine.sessions):
            self._copy_more(disk)

    def send_adopted(self, records: Records, size_bytes: int) -> None:
        self._records += records
        self._records_bytes += size_bytes
        self.run()
        self.machine.on_adoption()

    def record_consumer(self) -> None:
        if self.is_recording:
            self._record([CONSUMED, MESSAGES], 0)

    def tick(self) -> None:
        self.machine.tick()
        self._stuck_ticks = self._stuck_ticks + 1 if self._uncommitted else 0
        if self._stuck_ticks > PATIENCE_TICKS:
            self._fail_uncommitted()
        self._copy_more_to_all()

    def review(self, around: Surroundings) -> None:
        self.run()
        self.machine.min_copies = self.queue.rule().min_copies
        self.machine.copies_wanted = self.queue.copies_wanted()
        self.machine.review(around)
        self._compare()
        self.follow_machine()
        while self._uncommitted and self._uncommitted[0][0] <= self.machine.committed:
            self._uncommitted.popleft()[1].resolve(ACCEPTED)

    def follow_machine(self) -> None:
        machine = self.machine
        self.can_commit = machine.can_commit()
        is_recording = not machine.is_alone() or machine.committed < machine.index
        if is_recording != self.is_recording:
            self.is_recording = is_recording
            self.set_taps()

"""Know how far each other node's clock is from this one's, so that no due time moves between them.

A node keeps all due times by its own clock, and a leader converts those that it sends to a mirror
or gets from one. The *offset* that it uses is found by asking the peer for the time. It stays 0, so
that nothing is converted, unless an answer rules that out.

A restart reads the wall clock, which may have been stepped meanwhile. So a node stores the offsets,
and if it holds messages with due times, it *sets* its clock only when it meets a peer again: such
that the offset is what it was. One that holds none begins a new clock, under a new id.
"""

import logging
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from amqp_server.cluster.links.messages import CLOCK
from amqp_server.cluster.links.peers import Peer, Peers
from amqp_server.cluster.membership.members import Membership
from amqp_server.persistence.store import Store
from amqp_server.runtime.clock import Clock, has_due_times
from amqp_server.runtime.future import Future, resolved

log = logging.getLogger(__name__)

_KEY: list[object] = ["clock offsets"]
_TOLERANCE_MS = 200
_MAX_ROUND_TRIP_MS = 1500  # of an answer that changes an offset, which may be wrong by half of it
_NOTEWORTHY_MS = 2000
_ROUND_TICKS = 4


def continues_clock(store: Store) -> bool:
    """Whether this run goes on with the last one's clock, which is then held back until set."""
    return store.is_defined(_KEY) and has_due_times(store)


class ClockOffsets:
    def __init__(self, clock: Clock, store: Store, peers: Peers, members: Membership) -> None:
        self.is_set = not continues_clock(store)
        self.on_set: Callable[[int], None] = lambda step_ms: None
        self.on_known: Callable[[], None] = lambda: None  # a linked node's offset
        self._clock = clock
        self._store = store
        self._peers = peers
        self._members = members
        saved: Any = [secrets.token_hex(8), {}] if self.is_set else store.definition(_KEY)
        self._id: str = saved[0]
        self._last: dict[str, list[Any]] = saved[1]  # each disk's clock id and offset
        self._asked: set[Peer] = set()
        self._of_no_help: set[str] = set()  # to set this clock by
        self._ticks = 0

    def save(self) -> None:
        known = self._members.known.keys() | self._peers.linked.keys()
        self._last = {disk: last for disk, last in self._last.items() if disk in known}
        self._store.define(_KEY, [self._id, self._last])

    def awaits_peers(self) -> bool:
        """Whether a running node may yet give the time for this clock."""
        helpful = (self._last.keys() & self._members.live.keys()) - self._of_no_help
        return not self.is_set and bool(helpful)

    def set_clock(self, error_ms: int = 0) -> None:
        if not self.is_set:
            self.is_set = True
            self.on_set(self._clock.release(error_ms))
            self._asked.clear()
            for peer in self._peers.linked.values():
                self.ask(peer)

    def tick(self) -> None:
        self._ticks += 1
        for peer in self._peers.linked.values():
            if peer.disk not in self._peers.clock_offsets or self._ticks % _ROUND_TICKS == 0:
                self.ask(peer)

    def _own_ms(self) -> int:
        return self._clock.now_ms() + self._clock.held_ms

    def ask(self, peer: Peer) -> None:
        if peer not in self._asked:
            self._asked.add(peer)
            asked_ms, call = self._own_ms(), peer.call([CLOCK], [self.is_set])
            call.when_ready(partial(self._on_answer, peer, call, asked_ms, self.is_set))

    def on_ask(self, peer: Peer, message: list[Any]) -> None:
        answer = [self._id, self._own_ms()] if self.is_set else None
        peer.answer_when_ready(message[1], resolved(answer))
        if message[2] and peer.disk not in self._peers.clock_offsets:
            self.ask(peer)

    def _on_answer(self, peer: Peer, call: Future, asked_ms: int, was_set: bool) -> None:
        if was_set != self.is_set:
            return
        self._asked.discard(peer)
        if call.error is not None or peer.is_lost:
            return
        if call.value is None:  # of two that are starting, the later goes by the earlier
            if peer.incarnation > self._members.me.incarnation:
                self._of_no_help.add(peer.disk)
            return
        id, their_ms = call.value
        last_id, last_ms = self._last.get(peer.disk, ("", 0))
        expected_ms = last_ms if id == last_id else 0
        offset_ms = _offset_between(their_ms - self._own_ms(), their_ms - asked_ms, expected_ms)
        if offset_ms is None:
            return
        if self.is_set:
            self._note(peer, id, offset_ms)
        elif id != last_id:
            self._of_no_help.add(peer.disk)
        else:
            if abs(last_ms - offset_ms) >= _NOTEWORTHY_MS:
                what = "this node takes the time from node %s, and moves its clock by %+.0f s"
                log.warning(what, peer.name, (offset_ms - last_ms) / 1000)
            self.set_clock(last_ms - offset_ms)

    def _note(self, peer: Peer, id: str, offset_ms: int) -> None:
        if self._last.get(peer.disk) != [id, offset_ms]:
            self._last[peer.disk] = [id, offset_ms]
            self.save()
        is_first = peer.disk not in self._peers.clock_offsets
        self._peers.clock_offsets[peer.disk] = offset_ms
        if is_first:
            if abs(offset_ms) >= _NOTEWORTHY_MS:
                what = "the clock of node %s is %+.0f s from this one's; due times allow for it"
                log.warning(what, peer.name, offset_ms / 1000)
            self.on_known()


def _offset_between(low_ms: int, high_ms: int, expected_ms: int) -> int | None:
    """None if the expected one is ruled out, and the bounds are too far apart to give another."""
    if low_ms - _TOLERANCE_MS <= expected_ms <= high_ms + _TOLERANCE_MS:
        return expected_ms
    return (low_ms + high_ms) // 2 if high_ms - low_ms <= _MAX_ROUND_TRIP_MS else None

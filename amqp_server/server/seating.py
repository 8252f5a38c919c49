"""Decide where each client's socket is polled, so that a crowd delays no one who is at work.

opening   a lane for listeners and handshakes
open      a lane for established connections
seated    the loop's own poller, which is served first

The newest few connections are polled with the seated ones. A seat is earned by being read often.
When all are taken, the connection that has been silent for longest gives up its own.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.runtime.lane import Lane
from amqp_server.runtime.loop import Loop, Watcher

_NEWCOMERS: Final = 16
_SEATS: Final = 128
_STREAK: Final = 8  # reads that earn a seat
_MAX_GAP_S: Final = 0.4  # between those; heartbeats are further apart
_SILENCE_S: Final = 1.0  # after which a seat can be taken away


class Guest(Watcher):
    """It sets `read_s` at each read, and until it is seated calls `Seating.note_read` first."""

    def __init__(self, loop: Loop, descriptor: int) -> None:
        super().__init__(loop, descriptor)
        self.is_seated = False
        self.read_s = 0.0
        self.streak = 0


def _read_s(guest: Guest) -> float:
    return guest.read_s


class Seating:
    def __init__(self, loop: Loop) -> None:
        self.opening = Lane(loop)
        self._open = Lane(loop)
        self._loop = loop
        self._seated: set[Guest] = set()
        self._newcomers: dict[Guest, None] = {}  # oldest first
        self._full_until_s = 0.0  # no one has been silent for long enough before then

    def admit(self, guest: Guest) -> None:
        """Its handshake is over."""
        self._newcomers[guest] = None
        guest.move_to(self._loop.poller)
        if len(self._newcomers) > _NEWCOMERS:
            self._send_to_lane(next(iter(self._newcomers)))

    def note_read(self, guest: Guest) -> None:
        is_soon = self._loop.woken_s - guest.read_s < _MAX_GAP_S
        guest.streak = guest.streak + 1 if is_soon else 0
        if guest.streak >= _STREAK and (len(self._seated) < _SEATS or self._vacate()):
            self._seat(guest)

    def _vacate(self) -> bool:
        now_s = self._loop.woken_s
        if now_s < self._full_until_s:
            return False
        quietest = min(self._seated, key=_read_s)
        self._full_until_s = quietest.read_s + _SILENCE_S
        if now_s < self._full_until_s:
            return False
        self._send_to_lane(quietest)
        return True

    def _send_to_lane(self, guest: Guest) -> None:
        self.remove(guest)
        guest.move_to(self._open.members)

    def _seat(self, guest: Guest) -> None:
        self._newcomers.pop(guest, None)
        self._seated.add(guest)
        guest.is_seated, guest.streak = True, 0
        guest.move_to(self._loop.poller)

    def remove(self, guest: Guest) -> None:
        self._newcomers.pop(guest, None)
        self._seated.discard(guest)
        guest.is_seated = False

    def close(self) -> None:
        self.opening.close()
        self._open.close()

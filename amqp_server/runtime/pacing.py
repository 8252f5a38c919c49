"""Decide when a connection is better read by the clock than whenever it has data.

Waking the broker costs both sides many times what a small message does. So a client that writes
in a quick stream stops waking it, and is read every `PERIOD_S`, or in any turn that comes sooner.
If the stream slows down for that, the client was waiting for answers. Then it is read at once
again, and its next streak must be twice as long.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

PERIOD_S: Final = 0.00025
_MAX_GAP_S: Final = 0.00008  # between the reads of a streak
_MAX_READ_BYTES: Final = 4096  # with more, being woken is not what costs
_MAX_PERIOD_BYTES: Final = 16 * _MAX_READ_BYTES
_MIN_STREAK: Final = 6
_MAX_STREAK: Final = 4096
_KEPT_SHARE: Final = 0.6  # of the streak's rate
_PROVING_PERIODS: Final = 3


class Pace:
    def __init__(self) -> None:
        self.is_paced = False
        self._needed = _MIN_STREAK
        self._streak = 0  # of quick, small reads
        self._periods = 0  # for which it has kept its rate
        self._size_bytes = 0
        self._since_s = 0.0
        self._last_s = 0.0
        self._least_bytes_per_s = 0.0

    def note_read(self, now_s: float, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        if self.is_paced:
            if now_s - self._since_s >= PERIOD_S:
                self._end_period(now_s)
        elif now_s - self._last_s > _MAX_GAP_S or not 0 < size_bytes <= _MAX_READ_BYTES:
            self.stop(now_s)
        elif self._streak < self._needed:
            self._streak += 1
        elif now_s > self._since_s:
            self.is_paced = True
            self._least_bytes_per_s = _KEPT_SHARE * self._size_bytes / (now_s - self._since_s)
            self._since_s, self._size_bytes = now_s, 0
        self._last_s = now_s

    def _end_period(self, now_s: float) -> None:
        least_bytes = self._least_bytes_per_s * (now_s - self._since_s)
        if least_bytes <= self._size_bytes <= _MAX_PERIOD_BYTES:
            self._periods += 1
            self._since_s, self._size_bytes = now_s, 0
            return
        has_paid = self._periods >= _PROVING_PERIODS
        self._needed = _MIN_STREAK if has_paid else min(2 * self._needed, _MAX_STREAK)
        self.stop(now_s)

    def stop(self, now_s: float) -> None:
        self.is_paced = False
        self._streak = self._periods = self._size_bytes = 0
        self._since_s = now_s

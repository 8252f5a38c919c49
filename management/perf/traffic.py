"""The work done for each message: write it, and count it when it comes back.

    body:  serial number (8) | time sent, in ns (8) | filler

Messages are numbered from 1, over all producers. The consumers add up the squares of the numbers
that they see, so a lost message shows even if another came twice.

A producer writes frames that were encoded ahead of the run straight to its connection's output.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from librt.strings import read_u64_be
from pamqp.commands import Connection

from amqp_server.client.confirm_window import ConfirmWindow
from amqp_server.client.connection import OutgoingConnection
from amqp_server.client.events import ClientEvent, ConfirmEvent, MessageEvent
from amqp_server.management.perf.errors import LoadError
from amqp_server.management.perf.workload import Workload
from amqp_server.wire.frames import ACK, METHOD, NACK
from amqp_server.wire.methods import method_name
from amqp_server.wire.output import Output

STAMP_BYTES: Final = 16
CHECKSUM_MASK: Final = 0x0FFF_FFFF_FFFF_FFFF
_COMMIT: Final = b"\x00\x5a\x00\x14"
_COMMIT_OK: Final = 0x5A0015
_BATCH_BYTES: Final = 64 * 1024
_TURN_MESSAGES: Final = 16  # of one channel, before the next has its turn
_LATENCY_BITS: Final = 8


class Tally:
    def __init__(self) -> None:
        self.published = 0
        self.confirmed = 0
        self.delivered = 0
        self.checksum = 0
        self.latencies_us: dict[int, int] = {}  # how often each, rounded down by under 1%

    def add_latency(self, latency_us: int, count: int) -> None:
        dropped = max(0, latency_us.bit_length() - _LATENCY_BITS)
        rounded = latency_us >> dropped << dropped
        self.latencies_us[rounded] = self.latencies_us.get(rounded, 0) + count


class Producer:
    """One channel. A head is a message's frames up to its body, cut where its own id goes."""

    def __init__(
        self, channel: int, heads: list[list[bytes]], tail: bytes, limit: int, commits: bool
    ) -> None:
        self._channel = channel
        self._heads = heads
        self._tail = tail
        self._limit = limit
        self._commits = commits
        self.window = ConfirmWindow()

    def publish(self, output: Output, tally: Tally, most: int, stamp: bytes) -> int:
        if self._limit:
            unconfirmed = self.window.unconfirmed()
            most = 0 if self._commits and unconfirmed else min(most, self._limit - unconfirmed)
        count = 0
        while count < most and (self._commits or output.size_bytes < _BATCH_BYTES):
            count += 1
            self._write(output, tally.published + count, stamp)
        if count and self._commits:
            output.frame(METHOD, self._channel, _COMMIT)
        self.window.sent += count
        tally.published += count
        return count

    def _write(self, output: Output, serial: int, stamp: bytes) -> None:
        head = self._heads[serial % len(self._heads)]
        output.raw(head[0])
        if len(head) > 1:
            own_id = b"%016x" % serial
            for index in range(1, len(head)):
                output.raw(own_id)
                output.raw(head[index])
        output.raw(serial.to_bytes(8, "big"))
        output.raw(stamp)
        if len(self._tail) < _BATCH_BYTES:
            output.raw(self._tail)
        else:
            output.whole(self._tail)


class Traffic:
    """One connection's messages. `producers` has one for each channel, in order, or none."""

    def __init__(self, connection: OutgoingConnection, tally: Tally, workload: Workload) -> None:
        self.producers: list[Producer] = []
        self._connection = connection
        self._output = connection.output
        self._tally = tally
        self._size_bytes = workload.size_bytes
        self._acks = not workload.auto_ack
        self._nacks = workload.requeue
        self._turn = 0
        self._now_ns = 0
        self._batch_sent_ns = 0  # messages that were sent and read together share one latency
        self._batch_count = 0

    def publish(self, most: int, now_ns: int) -> int:
        """Write a batch of at most that many messages, and return how many."""
        channels = len(self.producers)
        stamp = now_ns.to_bytes(8, "big")
        count = idle = 0
        while idle < channels and count < most and self._output.size_bytes < _BATCH_BYTES:
            self._turn = (self._turn + 1) % channels
            share = most - count if channels == 1 else min(most - count, _TURN_MESSAGES)
            written = self.producers[self._turn].publish(self._output, self._tally, share, stamp)
            count += written
            idle = 0 if written else idle + 1
        return count

    def receive(self, now_ns: int) -> None:
        """Act on all that the connection has been fed."""
        self._now_ns = now_ns
        # No variable holds an event, so each is freed in time for the next to take its memory.
        while self._on_event(self._connection.next_event()):
            pass
        self._end_batch()

    def _on_event(self, event: ClientEvent | None) -> bool:
        if event is None:
            return False
        if isinstance(event, MessageEvent):
            self._on_message(event)
        elif event.index == NACK:
            raise LoadError("the broker refused a message (basic.nack)")
        elif isinstance(event, ConfirmEvent):
            window = self.producers[event.channel - 1].window
            self._tally.confirmed += window.confirm(event.tag, event.multiple)
        elif event.index == _COMMIT_OK:
            window = self.producers[event.channel - 1].window
            self._tally.confirmed += window.confirm(window.sent, True)
        elif event.index not in (Connection.Blocked.index, Connection.Unblocked.index):
            raise LoadError(f"the broker sent an unexpected {method_name(event.index)}")
        return True

    def _on_message(self, message: MessageEvent) -> None:
        if message.body_bytes != self._size_bytes:
            raise LoadError("a message arrived with another size than it was sent with")
        if self._nacks and not message.redelivered:
            nack = NACK.to_bytes(4, "big") + message.tag.to_bytes(8, "big")
            self._output.frame(METHOD, message.channel, nack + b"\x02")
            return
        if self._acks:
            self._output.confirm(message.channel, ACK, message.tag, False)
        data, at, end = message.first_piece
        if end - at < STAMP_BYTES:
            data, at = message.body(), 0
        tally = self._tally
        serial, sent_ns = int(read_u64_be(data, at)), int(read_u64_be(data, at + 8))
        tally.delivered += 1
        tally.checksum = (tally.checksum + serial * serial) & CHECKSUM_MASK
        if sent_ns != self._batch_sent_ns:
            self._end_batch()
            self._batch_sent_ns = sent_ns
        self._batch_count += 1

    def _end_batch(self) -> None:
        if self._batch_count:
            self._tally.add_latency((self._now_ns - self._batch_sent_ns) // 1000, self._batch_count)
            self._batch_count = 0

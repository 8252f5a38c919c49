"""The work done for each message: bytes in, bytes out, no socket. It is compiled.

    body:  serial number (8) | time sent, in ns (8) | filler

Messages are numbered from 1, over all producers. The consumers add up the squares of the numbers
that they see, so a lost message shows even if another came twice.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from librt.strings import read_u16_be, read_u32_be, read_u64_be

from amqp_server.management.perf.errors import LoadError, unexpected
from amqp_server.wire.frames import ACK, BODY, DELIVER, END, HEADER, METHOD, NACK, OVERHEAD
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
        self._sent = 0
        self._floor = 0  # all up to here are confirmed
        self._above: set[int] = set()

    def publish(self, output: Output, tally: Tally, most: int, stamp: bytes) -> int:
        if self._limit:
            unconfirmed = self._sent - self._floor - len(self._above)
            most = 0 if self._commits and unconfirmed else min(most, self._limit - unconfirmed)
        count = 0
        while count < most and (self._commits or output.size_bytes < _BATCH_BYTES):
            count += 1
            self._write(output, tally.published + count, stamp)
        if count and self._commits:
            output.frame(METHOD, self._channel, _COMMIT)
        self._sent += count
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

    def commit_done(self) -> int:
        return self.confirm(self._sent, True)

    def confirm(self, tag: int, multiple: bool) -> int:
        """Returns how many messages this confirms that were not confirmed before."""
        if tag > self._sent:
            raise LoadError("the broker confirmed a message that was never sent")
        before = self._floor + len(self._above)
        if tag == self._floor + 1 or (multiple and tag > self._floor):
            self._floor = tag
            if multiple and self._above:
                self._above = {other for other in self._above if other > tag}
        elif tag > self._floor:
            self._above.add(tag)
        while self._above and self._floor + 1 in self._above:
            self._floor += 1
            self._above.remove(self._floor)
        return self._floor + len(self._above) - before


class Delivery:
    """The message that is arriving on one channel."""

    def __init__(self) -> None:
        self.tag = 0
        self.redelivered = False
        self.owed_bytes = 0
        self.stamp = b""


class Traffic:
    """One connection's frames. Its channels are numbered from 1."""

    def __init__(
        self, output: Output, tally: Tally, channels: int, size_bytes: int, acks: bool, nacks: bool
    ) -> None:
        self.producers: list[Producer] = []
        self._output = output
        self._tally = tally
        self._deliveries = [Delivery() for _ in range(channels)]
        self._size_bytes = size_bytes
        self._acks = acks
        self._nacks = nacks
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

    def receive(self, data: bytes, now_ns: int) -> bytes:
        """Act on the whole frames in `data`, and return the rest."""
        self._now_ns = now_ns
        at = 0
        while len(data) - at >= OVERHEAD:
            end = at + 7 + int(read_u32_be(data, at + 3))
            if end >= len(data):
                break
            if data[end] != END:
                raise LoadError("the broker sent a frame with a wrong end")
            kind, channel = data[at], int(read_u16_be(data, at + 1))
            if kind == METHOD:
                self._on_method(channel, data, at + 7, end)
            elif kind == BODY:
                self._on_body(channel, data, at + 7, end)
            elif kind == HEADER and int(read_u64_be(data, at + 11)) != self._size_bytes:
                raise LoadError("a message arrived with another size than it was sent with")
            at = end + 1
        self._end_batch()
        return data[at:]

    def _on_method(self, channel: int, data: bytes, at: int, end: int) -> None:
        index = int(read_u32_be(data, at))
        if index == DELIVER:
            delivery = self._deliveries[channel - 1]
            tag_at = at + 5 + data[at + 4]
            delivery.tag = int(read_u64_be(data, tag_at))
            delivery.redelivered = data[tag_at + 8] != 0
            delivery.owed_bytes = self._size_bytes
        elif index == ACK:
            tag, multiple = int(read_u64_be(data, at + 4)), data[at + 12] != 0
            self._tally.confirmed += self.producers[channel - 1].confirm(tag, multiple)
        elif index == _COMMIT_OK:
            self._tally.confirmed += self.producers[channel - 1].commit_done()
        elif index == NACK:
            raise LoadError("the broker refused a message (basic.nack)")
        else:
            raise unexpected(data[at:end])

    def _on_body(self, channel: int, data: bytes, at: int, end: int) -> None:
        delivery = self._deliveries[channel - 1]
        delivery.owed_bytes -= end - at
        if end - at == self._size_bytes:
            self._on_message(channel, delivery, data, at)
            return
        delivery.stamp += data[at : min(end, at + STAMP_BYTES - len(delivery.stamp))]
        if not delivery.owed_bytes:
            self._on_message(channel, delivery, delivery.stamp, 0)
            delivery.stamp = b""

    def _on_message(self, channel: int, delivery: Delivery, data: bytes, at: int) -> None:
        if self._nacks and not delivery.redelivered:
            nack = NACK.to_bytes(4, "big") + delivery.tag.to_bytes(8, "big")
            self._output.frame(METHOD, channel, nack + b"\x02")
            return
        if self._acks:
            self._output.confirm(channel, ACK, delivery.tag, False)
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

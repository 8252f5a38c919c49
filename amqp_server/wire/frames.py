"""Frame constants, and the direct decoding of the methods that arrive once per message.

    frame:   type (1) | channel (2) | size (4) | payload (size) | 0xCE
    address: the exchange and the routing key, as two short strings

An address stands the same in a publish, a delivery and a return, so it is never taken apart
just to pass it on. The readers take a method's arguments as `data[at:end]`.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from librt.strings import read_u32_be, read_u64_be

from amqp_server.wire.errors import malformed
from amqp_server.wire.tables import short_string, skip_short

PROTOCOL_HEADER: Final = b"AMQP\x00\x00\x09\x01"

METHOD: Final = 1
HEADER: Final = 2
BODY: Final = 3
HEARTBEAT: Final = 8
END: Final = 0xCE
PAYLOAD_AT: Final = 7
OVERHEAD: Final = 8
FRAME_MAX: Final = 131072  # the largest frame that a client may negotiate

# pamqp's indexes of the same names, as constants that the compiler can fold.
PUBLISH: Final = 0x3C0028
RETURN: Final = 0x3C0032
DELIVER: Final = 0x3C003C
GET: Final = 0x3C0046
GET_OK: Final = 0x3C0047
ACK: Final = 0x3C0050
REJECT: Final = 0x3C005A
NACK: Final = 0x3C0078


def read_index(data: bytes, at: int, end: int) -> int:
    """The class and method ids at the start of a method's payload, as one number."""
    if end - at < 4:
        raise malformed("a method frame is too short to name a method")
    return int(read_u32_be(data, at))


def read_address(data: bytes, at: int, end: int) -> bytes:
    """The address in a basic.publish. Its flags are the last byte."""
    if skip_short(data, skip_short(data, at + 2, end), end) != end - 1:
        raise malformed("basic.publish has the wrong size")
    return data[at + 2 : end - 1]


def read_tag(data: bytes, at: int, end: int) -> int:
    """The delivery tag in an ack, nack or reject. Its flags are the last byte."""
    if end - at != 9:
        raise malformed("an acknowledgement has the wrong size")
    return int(read_u64_be(data, at))


def join_address(exchange: bytes, routing_key: bytes) -> bytes:
    return short_string(exchange) + short_string(routing_key)


def exchange_of(address: bytes) -> bytes:
    return address[1 : 1 + address[0]]


def routing_key_of(address: bytes) -> bytes:
    return address[2 + address[0] :]

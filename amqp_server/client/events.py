"""What an `OutgoingConnection` finds in the broker's bytes: messages, confirms and methods."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Any, Final

from mypy_extensions import mypyc_attr

# Stands for `data[at:end]`, without the copy.
Span = tuple[bytes, int, int]
_NOTHING: Final[Span] = (b"", 0, 0)


@mypyc_attr(acyclic=True)
class ClientEvent:
    """`index` says which method the broker sent. It is pamqp's, as in `Basic.Deliver.index`."""

    def __init__(self, channel: int, index: int) -> None:
        self.channel = channel
        self.index = index


@mypyc_attr(acyclic=True)
class MethodEvent(ClientEvent):
    """The reply to a call, or a notice such as basic.cancel or connection.blocked."""

    def __init__(self, channel: int, index: int, values: list[Any]) -> None:
        super().__init__(channel, index)
        self.values = values


@mypyc_attr(acyclic=True, free_list_len=1)
class ConfirmEvent(ClientEvent):
    """A basic.ack or basic.nack. A `ConfirmWindow` works out how many messages it covers."""

    def __init__(self, channel: int, index: int, tag: int, multiple: bool) -> None:
        super().__init__(channel, index)
        self.tag = tag
        self.multiple = multiple


@mypyc_attr(acyclic=True, free_list_len=1)
class MessageEvent(ClientEvent):
    """A basic.deliver, basic.get-ok or basic.return, with its content as the broker sent it.

    The parts are copied out only when they are asked for. Until the event is dropped, it keeps
    alive the whole of each read that they lie in.
    """

    def __init__(self, channel: int, index: int, address: Span) -> None:
        super().__init__(channel, index)
        self.tag = 0  # a returned message has none
        self.redelivered = False
        self.body_bytes = -1  # until the header has come
        self.missing_bytes = -1
        self.first_piece = _NOTHING  # of the body; most bodies have no other
        self._later_pieces: list[Span] | None = None
        self._address = address
        self._header = _NOTHING

    def set_header(self, header: Span, body_bytes: int) -> None:
        self._header = header
        self.body_bytes = self.missing_bytes = body_bytes

    def add_piece(self, data: bytes, at: int, end: int) -> None:
        if self.missing_bytes == self.body_bytes:
            self.first_piece = data, at, end
        elif self._later_pieces is None:
            self._later_pieces = [(data, at, end)]
        else:
            self._later_pieces.append((data, at, end))
        self.missing_bytes -= end - at

    def address(self) -> bytes:
        """The exchange and the routing key, in the form that `wire.frames` describes."""
        data, at, end = self._address
        return data[at:end]

    def header(self) -> bytes:
        data, at, end = self._header
        return data[at:end]

    def body(self) -> bytes:
        pieces = [self.first_piece, *(self._later_pieces or [])]
        return b"".join([memoryview(data)[at:end] for data, at, end in pieces])

"""Read request bodies, and bound the memory that one user's requests take."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import cast

import trio
from starlette.requests import Request

from amqp_server.management.api.errors import Refusal, bad_request

_TIMEOUT_S = 60
_SMALL_BYTES = 64 * 1024  # such a body is always read
_MAX_OTHERS_BYTES = 64 * 1024 * 1024
_MAX_STRUCTURE_BYTES = 1024 * 1024


def _too_large(reason: str) -> Refusal:
    return Refusal(413, "payload_too_large", reason)


class Bodies:
    def __init__(self) -> None:
        self._held_bytes: Counter[str] = Counter()  # by user

    @asynccontextmanager
    async def reading(self, request: Request, user: str, max_bytes: int) -> AsyncIterator[bytes]:
        """Read the body, and count it against the user's allowance until the block ends.

        A request over the allowance is refused. Making it wait would stall every other request on
        the same HTTP/2 connection.
        """
        buffer = bytearray()
        size_bytes = 0
        try:
            with trio.move_on_after(_TIMEOUT_S) as timeout:
                async for part in request.stream():
                    buffer += part
                    size_bytes += len(part)
                    self._held_bytes[user] += len(part)
                    self._check(user, size_bytes, max_bytes)
            if timeout.cancelled_caught:
                reason = f"the body took over {_TIMEOUT_S} s to arrive"
                raise Refusal(408, "request_timeout", reason)
            yield cast(bytes, buffer)  # a copy of a large one would hold up the broker
        finally:
            self._held_bytes -= Counter({user: size_bytes})

    def _check(self, user: str, size_bytes: int, max_bytes: int) -> None:
        if size_bytes > max_bytes:
            raise _too_large(f"the body is over {max_bytes} bytes")
        if size_bytes > _SMALL_BYTES and self._held_bytes[user] - size_bytes > _MAX_OTHERS_BYTES:
            reason = f"this user's other requests hold over {_MAX_OTHERS_BYTES} bytes; try again"
            raise Refusal(503, "busy", reason)


def require_mostly_text(body: bytes) -> None:
    """Refuse a large JSON body unless nearly all of it is strings.

    Once parsed, objects and lists take 25 times their size.
    """
    if len(body) <= _MAX_STRUCTURE_BYTES:
        return
    if b"\0" in body:  # as in UTF-16, where a quote's byte may be half of another character
        raise bad_request("a body this large must be JSON in UTF-8")
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    between_strings = unescaped.split(b'"', _MAX_STRUCTURE_BYTES // 8)[::2]
    if sum(map(len, between_strings)) > _MAX_STRUCTURE_BYTES:
        raise _too_large(f"apart from its strings, the body is over {_MAX_STRUCTURE_BYTES} bytes")

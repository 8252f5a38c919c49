"""What a backlog stores."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from mypy_extensions import mypyc_attr

NEVER: Final = 1 << 60
_OBJECTS_BYTES: Final = 220  # what Python adds to a message's own bytes


@mypyc_attr(acyclic=True)
class Message:
    """Never changed, so the backlogs that it reaches share one. Its bytes mean nothing here."""

    def __init__(
        self,
        address: bytes,
        header: bytes,
        body: bytes,
        time_ms: int,
        notes: bytes = b"",
        due_ms: int = NEVER,
    ) -> None:
        self.address = address
        self.header = header
        self.body = body
        self.time_ms = time_ms
        self.notes = notes  # what the broker keeps with it and shows to no client
        self.due_ms = due_ms
        self.memory_bytes = len(header) + len(body) + len(address) + _OBJECTS_BYTES

    def due_at(self, due_ms: int) -> Message:
        return Message(self.address, self.header, self.body, self.time_ms, self.notes, due_ms)

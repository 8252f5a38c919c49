"""What the broker remembers about a message and shows to no client."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

import msgpack

from amqp_server.persistence.message import NEVER, Message

MAX_QUEUES_NOTED: Final = 16
_PACKER: Final = msgpack.Packer()


class Notes:
    def __init__(self, copies: list[bytes], blind_copies: list[bytes], has_died: bool) -> None:
        self.copies = copies  # the keys of its CC header, for as long as they route
        self.blind_copies = blind_copies  # the keys of its BCC header, which has been removed
        self.has_died = has_died  # so its x-death header is ours, and not a client's
        self.returns = 0  # these two are as of its last wait for a retry
        self.expires_ms = NEVER
        self.recent_deaths: int | None = None  # since an operator moved it, if one has
        self.route: list[list[str]] = []  # in an outbox: the kinds and names it was for at first
        self.due_for: list[str] = []  # of a blocked delayed message: its queues when it fell due

    @staticmethod
    def of(message: Message) -> Notes:
        if not len(message.notes):
            return Notes([], [], False)
        fields = msgpack.unpackb(message.notes)
        notes = Notes(fields.get("cc", []), fields.get("bcc", []), fields.get("died", False))
        notes.returns, notes.expires_ms = fields.get("retry", [0, NEVER])
        notes.recent_deaths, notes.route = fields.get("recent"), fields.get("for", [])
        notes.due_for = fields.get("due for", [])
        return notes

    def encode(self) -> bytes:
        fields: dict[str, object] = {
            "cc": self.copies,
            "bcc": self.blind_copies,
            "died": self.has_died,
        }
        if self.returns:
            fields["retry"] = [self.returns, self.expires_ms]
        if self.recent_deaths is not None:
            fields["recent"] = self.recent_deaths
        if self.route:
            fields["for"] = self.route
        if self.due_for:
            fields["due for"] = self.due_for
        encoded: bytes = _PACKER.pack(fields)
        return encoded

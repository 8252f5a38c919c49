"""Convert the times in messages from one node's clock to another's; see `clock_offsets`."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Any

from amqp_server.broker.routing.notes import Notes
from amqp_server.cluster.replication.copies import PUT, WAITING
from amqp_server.cluster.replication.replication import Records
from amqp_server.persistence.message import NEVER, Message


def shifted(time_ms: int, by_ms: int) -> int:
    return NEVER if time_ms == NEVER else max(0, min(time_ms + by_ms, NEVER - 1))


def shifted_records(records: Records, by_ms: int) -> Records:
    """The given ones stay as they are, since other copies may get them too."""
    if not by_ms:
        return records
    return [_shifted_put(record, by_ms) if record[0] == PUT else record for record in records]


def _shifted_put(record: list[Any], by_ms: int) -> list[Any]:
    put = list(record)
    put[5], put[9] = shifted(record[5], by_ms), shifted(record[9], by_ms)
    if record[1] == WAITING:  # one that waits for a retry has its expiry in its notes
        notes = Notes.of(Message(b"", b"", b"", 0, record[10]))
        if notes.expires_ms != NEVER:
            notes.expires_ms = shifted(notes.expires_ms, by_ms)
            put[10] = notes.encode()
    return put

"""The records of the batch that is forming: one flat list, each operation before its operands.

    MESSAGE   address, header, body, time_ms, notes
    PUT       backlog, seq, rank, due_ms or nil    the last MESSAGE joins a backlog
    REMOVE    backlog, seq, count, body_bytes, acknowledged
    RETURNS   backlog, seq, count                  how often a message has come back
    OPEN      backlog
    DROP      backlog
    DEFINE    key, value
    UNDEFINE  key

A message that reaches many backlogs is one MESSAGE and many PUTs. Removals of neighbouring
messages are one REMOVE.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.persistence.message import NEVER, Message

MESSAGE: Final = 1
PUT: Final = 2
REMOVE: Final = 3
RETURNS: Final = 4
OPEN: Final = 5
DROP: Final = 6
DEFINE: Final = 7
UNDEFINE: Final = 8

OPERANDS: Final = {
    MESSAGE: 5,
    PUT: 4,
    REMOVE: 5,
    RETURNS: 3,
    OPEN: 1,
    DROP: 1,
    DEFINE: 2,
    UNDEFINE: 1,
}
_RECORD_BYTES: Final = 16  # a guess that is good enough for flow control


class Records:
    def __init__(self, number: int) -> None:
        self.number = number  # of the batch that these records will be in
        self.size_bytes = 0
        self.urgent = False  # someone waits for them, or may
        self._items: list[object] = []
        self._message: Message | None = None
        # The REMOVE that is still growing. It follows all that is in `_items`.
        self._run_backlog = 0
        self._run_seq = 0
        self._run_count = 0
        self._run_bytes = 0
        self._run_acknowledged = False

    def add(self, record: list[object], size_bytes: int = 0) -> None:
        self.end_run()
        self._items.extend(record)
        self.size_bytes += _RECORD_BYTES + size_bytes

    def put(self, backlog: int, seq: int, rank: int, due_ms: int, message: Message) -> None:
        items = self._items
        if message is not self._message:
            self._message = message
            self.size_bytes += len(message.header) + len(message.body) + len(message.address)
            items.append(MESSAGE)
            items.append(message.address)
            items.append(message.header)
            items.append(message.body)
            items.append(message.time_ms)
            items.append(message.notes)
        items.append(PUT)
        items.append(backlog)
        items.append(seq)
        items.append(rank)
        items.append(None if due_ms == NEVER else due_ms)
        self.size_bytes += _RECORD_BYTES
        self.urgent = True

    def remove(self, backlog: int, seq: int, body_bytes: int, acknowledged: bool) -> None:
        if not (
            self._run_count
            and seq == self._run_seq + self._run_count
            and backlog == self._run_backlog
            and acknowledged == self._run_acknowledged
        ):
            self.end_run()
            self._run_backlog = backlog
            self._run_seq = seq
            self._run_acknowledged = acknowledged
            self.size_bytes += _RECORD_BYTES
        self._run_count += 1
        self._run_bytes += body_bytes

    def end_run(self) -> None:
        """Call this before a put that may be of a message that was removed: a mirror's."""
        if self._run_count:
            items = self._items
            items.append(REMOVE)
            items.append(self._run_backlog)
            items.append(self._run_seq)
            items.append(self._run_count)
            items.append(self._run_bytes)
            items.append(self._run_acknowledged)
            self._run_count = self._run_bytes = 0

    def count_items(self) -> int:
        return len(self._items)

    def take_so_far(self) -> list[object]:
        """The batch goes on."""
        items, self._items = self._items, []
        return items

    def take(self) -> list[object]:
        """End this batch and begin the next."""
        self.end_run()
        items, self._items = self._items, []
        self._message = None
        self.number += 1
        self.size_bytes = 0
        self.urgent = False
        return items

"""Apply the records of a batch to a store that is being recovered."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Any

import msgpack

from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.copying import page_holding, place_at
from amqp_server.persistence.message import NEVER, Message
from amqp_server.persistence.page import SLOT_MASK
from amqp_server.persistence.records import (
    DEFINE,
    DROP,
    MESSAGE,
    OPEN,
    OPERANDS,
    PUT,
    REMOVE,
    RETURNS,
    UNDEFINE,
)
from amqp_server.persistence.store import Store


def replay(store: Store, payload: memoryview) -> None:
    """A repair may have dropped an earlier batch. So a put opens its backlog if need be, and
    other records about what isn't there are passed over."""
    items: list[Any] = msgpack.unpackb(payload)
    message = Message(b"", b"", b"", 0)
    at = 0
    while at < len(items):
        operation: int = items[at]
        end = at + 1 + OPERANDS[operation]
        operands = items[at + 1 : end]
        at = end
        if operation == MESSAGE:
            message = Message(operands[0], operands[1], operands[2], operands[3], operands[4])
        elif operation == DEFINE:
            store.packed_definitions[operands[0]] = operands[1]
        elif operation == UNDEFINE:
            store.packed_definitions.pop(operands[0], None)
        elif operation == OPEN:
            store.add_backlog(operands[0], True)
        elif operation == PUT:
            backlog = store.backlogs.get(operands[0]) or store.add_backlog(operands[0], True)
            place_at(backlog, operands[1], operands[2], True, operands[3] or NEVER, message)
        elif operands[0] in store.backlogs:
            _change(store, store.backlogs[operands[0]], operation, operands)
    while store.pager.relieve():
        pass


def _change(store: Store, backlog: Backlog, operation: int, operands: list[Any]) -> None:
    if operation == REMOVE:
        _remove(backlog, operands[1], operands[2], operands[3], operands[4])
    elif operation == RETURNS:
        page = page_holding(backlog, operands[1])
        if page is not None:
            page.set_returns(operands[1] & SLOT_MASK, operands[2])
    elif operation == DROP:
        store.backlogs.pop(backlog.id).clear()


def _remove(backlog: Backlog, first: int, count: int, body_bytes: int, acknowledged: bool) -> None:
    for seq in range(first, first + count):
        page = page_holding(backlog, seq)
        if page is not None:
            backlog.erase(page, seq & SLOT_MASK)
    backlog.durable_bytes = backlog.ready_bytes = max(0, backlog.durable_bytes - body_bytes)
    if acknowledged:
        backlog.acknowledged += count

"""What a client was told and what it gave up, and so what a restarted broker must hold.

A message and the dead letter that it becomes are one entry: it must be in exactly one queue.
"""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

DEAD_LETTERS = {"dead": "source", "buried": "quorum", "expired": "expiring"}  # and their sources
WAITING = ("retried", "late")  # their messages join the queue when due, with a header changed


class Broken(AssertionError):
    """A promise wasn't kept."""


def require(condition, complaint):
    if not condition:
        raise Broken(complaint)


def body_of(number, size_bytes):
    return number.to_bytes(4) + hashlib.shake_128(b"%d" % number).digest(size_bytes)


def key_of(queue, body):
    return DEAD_LETTERS.get(queue, queue), int.from_bytes(body[:4])


class Found(NamedTuple):
    body: bytes
    header: bytes
    redelivered: bool


@dataclass
class Entry:
    body: bytes
    header: bytes
    channel: int
    rank: int
    is_persistent: bool
    expires: bool = False
    is_confirmed: bool = False
    is_released: bool = False  # an ack was sent, so it may be gone
    is_gone: bool = False  # and now it must be
    delivered_from: set = field(default_factory=set)


@dataclass
class Transaction:
    published: list = field(default_factory=list)
    acknowledged: list = field(default_factory=list)


class Ledger:
    def __init__(self):
        self.entries = {}  # by queue and number
        self.transactions = []  # those whose commit was sent, and not answered
        self.queues = {}  # whether each must exist or must not; absent while that is open

    def check(self, queues, has_restarted=True):
        """`queues` has, for each queue, what it delivered once everything had fallen due."""
        for name, must_exist in self.queues.items():
            require((name in queues) == must_exist, f"definition of {name} was undone")
        copies = Counter(key_of(name, each.body) for name in queues for each in queues[name])
        for name, messages in queues.items():
            self._check_queue(name, messages, has_restarted)
        for key, entry in self.entries.items():
            is_kept = entry.is_persistent or not has_restarted
            is_owed = is_kept and entry.is_confirmed and not entry.is_released
            require(copies[key] or not is_owed, f"lost or stranded: {key}")
            require(copies[key] <= 1, f"doubled: {key}")
        for transaction in self.transactions:
            self._check_transaction(transaction, copies)

    def _check_queue(self, name, messages, has_restarted):
        last_numbers, last_rank = {}, 255
        for body, header, redelivered in messages:
            key = key_of(name, body)
            entry = self.entries.get(key)
            require(entry and entry.body == body, f"changed: {key}")
            is_kept = entry.is_persistent or not has_restarted
            require(is_kept and not entry.is_gone, f"came back: {key}")
            require(name in DEAD_LETTERS or not entry.expires, f"not expired: {key}")
            require(redelivered or name not in entry.delivered_from, f"not flagged: {key}")
            if name not in DEAD_LETTERS and name not in WAITING:
                require(entry.header == header or name == "quorum", f"changed: {key}")
                line = entry.channel, entry.rank
                is_in_order = entry.rank <= last_rank and last_numbers.get(line, 0) < key[1]
                require(is_in_order, f"reordered: {key}")
                last_numbers[line], last_rank = key[1], entry.rank

    def _check_transaction(self, transaction, copies):
        entries = self.entries
        applied = {copies[key] > 0 for key in transaction.published if not entries[key].is_released}
        for key in transaction.acknowledged:
            if entries[key].is_persistent and entries[key].is_confirmed:
                applied.add(copies[key] == 0)
        require(len(applied) <= 1, f"half applied: {transaction}")

    def restart(self, queues):
        """A broker now serves these, so they are as good as confirmed, and the rest is over."""
        self.check(queues)
        found = {key_of(name, each.body) for name in queues for each in queues[name]}
        self.entries = {key: entry for key, entry in self.entries.items() if key in found}
        for entry in self.entries.values():
            entry.is_confirmed, entry.is_released = True, False
        self.transactions = []

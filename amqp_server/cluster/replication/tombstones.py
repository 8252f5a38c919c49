"""Record each deletion of a durable queue, as the evidence on which nodes drop their copies.

A *tombstone* is the definition `["deleted", QUEUE_ID]`, made in the same change as the deletion.
It names the messages that go with the queue, by their sequence numbers: those that the deleting
leader had seen. A leader can be behind other copies, after a promotion or a restore, and then a
queue that it finds empty or unused is not. So a copy keeps any message that is not named.

A person can also delete a queue without its leader: one that is down, or with its virtual host.
That is an order to destroy whatever it holds, so its tombstone names every message.
"""

from collections.abc import Iterable
from typing import Any

import msgpack

from amqp_server.broker.catalog import Catalog
from amqp_server.cluster.replication.copies import ROLES, Copy
from amqp_server.cluster.replication.seen import held_spans, join_spans

SeenSpans = list[Any]  # for each of a copy's backlogs; see `seen`

NO_MESSAGE: SeenSpans = [[]] * ROLES
EVERY_MESSAGE: SeenSpans = [[[0, (1 << 64) - 1]]] * ROLES

_KIND = "deleted"
_PREFIX = msgpack.packb([_KIND, ""])[:-1]
# Over 10,000 of them. A node that was away for more keeps its old copies in lost+found.
_MAX_BYTES = 1024 * 1024


def known_to(copy: Copy) -> SeenSpans:
    """All that it has seen or holds. Its record of the former is bounded, and may have gaps."""
    known = [[(first, end) for first, end in seen.spans()] for seen in copy.seen]
    for role, backlog in copy.present():
        for page in backlog.pages.values():
            known[role] += held_spans(page)
    return [[list(span) for span in join_spans(spans)] for spans in known]


class Tombstones:
    def __init__(self, definitions: dict[bytes, bytes]) -> None:
        self._definitions = definitions
        self._sizes: dict[bytes, int] = {}  # of those in the log, by key, oldest first
        self._total_bytes = 0
        self._number = 0  # of the latest

    def deleted_messages(self, queue_id: str) -> SeenSpans:
        packed = self._definitions.get(msgpack.packb([_KIND, queue_id]))
        return NO_MESSAGE if packed is None else list(msgpack.unpackb(packed)["seen"])

    def record(self, catalog: Catalog, queue_id: str, seen: SeenSpans) -> None:
        """Call this under the lock."""
        catalog.define([_KIND, queue_id], {"number": self._number + 1, "seen": seen})
        excess_bytes = self._total_bytes - _MAX_BYTES
        for key, size_bytes in self._sizes.items():
            if excess_bytes <= 0:
                break
            if key != msgpack.packb([_KIND, queue_id]):
                catalog.undefine(msgpack.unpackb(key))
            excess_bytes -= size_bytes

    def on_definitions(self, keys: Iterable[bytes]) -> None:
        added = []
        for key in keys:
            if key.startswith(_PREFIX):
                self._total_bytes -= self._sizes.pop(key, 0)
                if key in self._definitions:
                    added.append((msgpack.unpackb(self._definitions[key])["number"], key))
        for number, key in sorted(added):
            self._number = max(self._number, number)
            self._sizes[key] = len(key) + len(self._definitions[key])
            self._total_bytes += self._sizes[key]

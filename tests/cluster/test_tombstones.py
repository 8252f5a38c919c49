"""The record of deletions is bounded, and forgets the oldest first."""

import msgpack

from amqp_server.cluster.definitions.tombstones import EVERY_MESSAGE, NO_MESSAGE, Tombstones


class Log:
    """Stands in for the catalog."""

    def __init__(self):
        self.values, self.changed = {}, set()

    def define(self, key, value):
        self.values[msgpack.packb(key)] = msgpack.packb(value)
        self.changed.add(msgpack.packb(key))

    def undefine(self, key):
        del self.values[msgpack.packb(key)]
        self.changed.add(msgpack.packb(key))


def test_the_oldest_tombstones_go_and_then_name_no_message():
    log, ids = Log(), [f"{number:024}" for number in range(15_000)]
    for some in ids[:5000], ids[5000:]:  # with a restart in between
        tombstones = Tombstones(log.values)
        tombstones.on_definitions(set(log.values))
        for queue_id in some:
            log.changed = set()
            tombstones.record(log, queue_id, EVERY_MESSAGE)
            tombstones.on_definitions(log.changed)
    kept = len(log.values)
    assert 10_000 < kept < len(ids)
    expected = [NO_MESSAGE] * (len(ids) - kept) + [EVERY_MESSAGE] * kept
    assert [tombstones.deleted_messages(queue_id) for queue_id in ids] == expected

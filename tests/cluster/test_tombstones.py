"""What a deletion names, and for how long it is remembered."""

import msgpack
from storage.simulation.disk import SimulatedDisk

from amqp_server.cluster.replication.copies import MESSAGES, PUT, Copy
from amqp_server.cluster.replication.seen import MAX_SPANS
from amqp_server.cluster.replication.tombstones import (
    EVERY_MESSAGE,
    NO_MESSAGE,
    Tombstones,
    known_to,
)
from amqp_server.persistence.message import NEVER
from amqp_server.persistence.recovery import open_store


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


def test_a_deletion_names_all_that_its_leader_holds_however_scattered_and_nothing_else():
    copy = Copy(open_store(SimulatedDisk(), 10**7), "id", True)
    seqs = range(0, 4 * MAX_SPANS, 2)
    copy.apply([[PUT, MESSAGES, seq, 0, True, NEVER, b"", b"", b"body", 0, b""] for seq in seqs])
    assert known_to(copy) == [[[seq, seq + 1] for seq in seqs], [], []]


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

"""Whatever a journal file holds, recovery refuses it or gives the start of what was written."""

from functools import cache

from fuzz.bench import Bench
from fuzz.frames import LOGIN, converse, framed, pieces
from pika import spec
from storage.simulation.disk import SimulatedDisk

from amqp_server.persistence.errors import StorageError

BODIES = [b"message %d" % number for number in range(6)]


@cache
def _written():
    bench, messages = Bench(), [("", "q", body, {"delivery_mode": 2}) for body in BODIES]
    converse(
        bench, [LOGIN, *framed(pieces(spec.Queue.Declare(queue="q", durable=True), *messages))]
    )
    return bench


def _bodies(bench):
    queue = bench.broker.vhosts["/"].queues.get("q")
    return (
        []
        if queue is None
        else [each.hand_over().body for each in iter(queue.local.next_delivery, None)]
    )


def check(data):
    disk = SimulatedDisk(_written().disk.contents() | {"journal-00000001": data})
    try:
        recovered = Bench(disk)
    except StorageError:
        assert not _written().journal().startswith(data), "a torn write was taken for damage"
        return
    again, bodies = recovered.restarted(), _bodies(recovered)
    assert bodies == BODIES[: len(bodies)]
    assert _bodies(again) == bodies
    if data.startswith(SEEDS[0]):
        assert bodies == BODIES


SEEDS = [_written().journal() + bytes(8)]

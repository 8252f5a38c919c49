"""Promises 1 and 2 on a disk that loses what wasn't synced, and proof that the check can fail."""

import itertools
import types
from collections import Counter
from pathlib import Path

import msgpack
import pytest
from storage.simulation.disk import SimulatedDisk, SimulatedFile
from storage.simulation.ledger import Broken
from storage.simulation.run import Simulation

from amqp_server.persistence import records
from amqp_server.persistence.journal_files import frame_batch
from amqp_server.persistence.snapshot import read_snapshot
from amqp_server.server import storage


@pytest.mark.timeout(1800)
def test_no_crash_point_loses_changes_or_reorders_a_confirmed_message(is_long):
    points, in_recovery, failed_reads, seeds = Counter(), 0, 0, itertools.count()
    while points.total() < (10_000 if is_long else 800):
        simulation = Simulation(next(seeds)).run()
        points += simulation.crash_points
        in_recovery += simulation.recovery_crash_points
        failed_reads += simulation.failed_reads
    print(f"{points.total()} crash points, {in_recovery} in recovery, {next(seeds)} seeds", points)
    print(f"{failed_reads} failed reads")
    assert in_recovery
    assert failed_reads
    for operation in "write journal", "sync pages", "rename snapshot.new", "delete pages":
        assert points[operation], f"the workload never came to '{operation}'"


def test_bursts_of_large_messages_that_fall_due_together_are_all_delivered(is_long):
    for seed in range(6 if is_long else 2):
        Simulation(seed, large=True).run(lives=2, steps=200)


def skipping_syncs_of(prefix):
    class File(SimulatedFile):
        def sync(self):
            if not self.name.startswith(prefix):
                super().sync()

    return type("Disk", (SimulatedDisk,), {"file_class": File})


class SkippingDirectorySyncs(SimulatedDisk):
    def sync(self):
        if "format" not in self._synced:
            super().sync()


def editing_batches(edit):
    """A disk that passes the records of each batch through `edit`, with correct checksums."""

    class File(SimulatedFile):
        def write(self, offset, *parts):
            if self.name.startswith("journal") and len(parts) > 1:
                header, payload = parts[0], b"".join(parts[1:])
                items, batch = msgpack.unpackb(payload), []
                while items:
                    size = 1 + records.OPERANDS[items[0]]
                    batch.append(items[:size])
                    del items[:size]
                edited = msgpack.packb([item for record in edit(batch) for item in record])
                numbers = int(self.name.partition("-")[2]), int.from_bytes(header[4:12])
                parts = frame_batch(read_snapshot(self.disk).salt, *numbers, [edited]).parts
            super().write(offset, *parts)

    return type("Disk", (SimulatedDisk,), {"file_class": File})


def changing_bodies(batch):
    for record in batch:
        if record[0] == records.MESSAGE:
            record[3] = record[3][:4] + record[3][:3:-1]
    return batch


def dropping_the_last_put(batch):
    puts = [at for at, record in enumerate(batch) if record[0] == records.PUT]
    for at in puts[-1:]:
        batch[at][1] = 127  # into a backlog that no queue has
    return batch


def dropping_removals(batch):
    for record in batch:
        if record[0] == records.REMOVE:
            record[1] = 127
    return batch


def swapping_messages(batch):
    """Two neighbours in one backlog change places."""
    for at in range(len(batch) - 3):
        kinds = [record[0] for record in batch[at : at + 5]]
        is_pair = kinds[:4] == [records.MESSAGE, records.PUT] * 2 and kinds[4:] != [records.PUT]
        if is_pair and batch[at + 1][1] == batch[at + 3][1]:
            batch[at], batch[at + 2] = batch[at + 2], batch[at]
    return batch


SABOTAGE = {
    "no journal sync": (skipping_syncs_of("journal"), "lost|undone|damaged"),
    "no page sync": (skipping_syncs_of("pages"), "lost|half applied"),
    "no snapshot sync": (skipping_syncs_of("snapshot"), "snapshot is damaged"),
    "no directory sync": (SkippingDirectorySyncs, "lost|undone|damaged"),
    "a dropped put": (editing_batches(dropping_the_last_put), "lost|half applied"),
    "dropped removals": (editing_batches(dropping_removals), "doubled|came back|half applied"),
    "changed bodies": (editing_batches(changing_bodies), "changed"),
    "swapped messages": (editing_batches(swapping_messages), "reordered"),
}


@pytest.mark.parametrize("fault", SABOTAGE)
def test_the_simulation_catches_a_broken_broker(fault):
    disk_class, complaint = SABOTAGE[fault]
    with pytest.raises(Broken, match=complaint):
        [Simulation(seed, disk_class).run() for seed in range(10)]


def test_the_simulation_catches_a_checkpoint_that_splits_a_dead_letter():
    """The module may be compiled, so a copy of its source is changed."""
    source = Path(storage.__file__).with_name("storage.py").read_text()
    assert source.count("self._scheduler.settle()") == 1
    careless = types.ModuleType(storage.__name__)
    exec(source.replace("self._scheduler.settle()", "pass"), vars(careless))
    with pytest.raises(Broken, match=r"lost or stranded: \('(source|expiring)'"):
        [Simulation(seed, storage_class=careless.Storage).run() for seed in range(10)]

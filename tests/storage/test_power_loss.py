"""Promises 1 and 2 on a disk that loses what wasn't synced, and proof that the check can fail."""

import itertools
import re
from collections import Counter

import msgpack
import pytest
from storage.simulation.disk import SimulatedDisk, SimulatedFile
from storage.simulation.ledger import Broken
from storage.simulation.run import Simulation

from amqp_server.persistence import records
from amqp_server.persistence.checkpoint import Checkpoint
from amqp_server.persistence.journal_files import frame_batch
from amqp_server.persistence.snapshot import read_snapshot
from amqp_server.runtime.future import resolved
from amqp_server.runtime.scheduler import Timer
from amqp_server.server.storage.storage import Storage


@pytest.mark.timeout(1800)
def test_no_crash_point_loses_changes_or_reorders_a_confirmed_message(is_long):
    points, in_recovery, failures, seeds = Counter(), 0, Counter(), itertools.count()
    while points.total() < (10_000 if is_long else 800):
        simulation = Simulation(next(seeds)).run()
        points += simulation.crash_points
        in_recovery += simulation.recovery_crash_points
        failures += simulation.failures
    print(f"{points.total()} crash points, {in_recovery} in recovery, {next(seeds)} seeds", points)
    print("failed:", failures)
    assert in_recovery
    assert failures.keys() == {"reads", "writes"}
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


def is_caught(complaint, **sabotage):
    for seed in range(20):
        try:
            Simulation(seed, **sabotage).run()
        except Broken as error:
            if re.search(complaint, str(error)):
                return True
    return False


@pytest.mark.parametrize("fault", SABOTAGE)
def test_the_simulation_catches_a_broken_broker(fault):
    disk_class, complaint = SABOTAGE[fault]
    assert is_caught(complaint, disk_class=disk_class)


@pytest.mark.parametrize(
    ("method", "careless"),
    [
        pytest.param("write_pages", lambda _: True, id="it commits before its extents are written"),
        pytest.param("_pack_changes", lambda _: iter(()), id="it ignores what changes meanwhile"),
        pytest.param("_require_no_failure", lambda _: None, id="it ignores a failed write"),
    ],
)
def test_the_simulation_catches_a_careless_checkpoint(monkeypatch, method, careless):
    monkeypatch.setattr(Checkpoint, method, careless)
    assert is_caught("lost|damaged|came back")


def test_the_simulation_catches_a_checkpoint_that_splits_a_dead_letter():
    def running_chores_before_jobs(store, loop, make_worker):
        def on_timer():
            loop.scheduler.chores.take_turn(0)
            if storage.checkpoints.is_running:
                timer.set_after(0)

        def on_start():
            timer.set_after(0)
            return resolved()

        timer, storage = Timer(loop.scheduler, on_timer), Storage(store, loop, make_worker)
        storage.checkpoints.before_start = on_start
        loop.scheduler.chores._settle = lambda: None
        return storage

    complaint = r"lost or stranded: \('(source|expiring)'"
    assert is_caught(complaint, storage_class=running_chores_before_jobs)

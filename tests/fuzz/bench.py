"""A broker in this process, on a disk in memory, whose turns the caller runs."""

from storage.simulation.disk import SimulatedDisk

from amqp_server.broker.restore import restore_broker
from amqp_server.broker.salvage import check_definitions
from amqp_server.persistence.invariants import check_store
from amqp_server.persistence.journal_files import JournalWriter
from amqp_server.persistence.recovery import open_store
from amqp_server.persistence.snapshot import Snapshot, write_snapshot

EMPTY = Snapshot(1, 1, 1, 1, {}, [])  # with a fixed salt, an input means the same in every run


class Bench:
    def __init__(self, disk=None):
        if disk is None:
            disk = SimulatedDisk()
            write_snapshot(disk, EMPTY)
        self.disk = disk
        self.broker = restore_broker(open_store(disk), 1_700_000_000_000)
        self._writer = JournalWriter(disk)

    def turn(self):
        """Run a turn of a millisecond, with its sync. Say whether more may be left to do."""
        scheduler, journal = self.broker.scheduler, self.broker.store.journal
        scheduler.now_ms += 1
        scheduler.chores.renew()
        scheduler.run_timers()
        scheduler.chores.take_turn(0)
        scheduler.run_jobs()
        journal.hurry(journal.position())
        batch = journal.next_batch()
        if batch is None:
            is_due = scheduler.next_timer_ms() <= scheduler.now_ms + 1
            return is_due or not scheduler.chores.is_idle()
        self._writer.write(batch)
        journal.mark_synced(batch.number)
        scheduler.note_syncs()
        return True

    def settle(self):
        while self.turn():
            pass

    def crashed(self):
        return Bench(SimulatedDisk(self.disk.contents()))

    def restarted(self):
        self.settle()
        assert check_store(self.broker.store) + check_definitions(self.broker.store) == []
        return self.crashed()

    def journal(self):
        return self.disk.contents()["journal-00000001"].rstrip(b"\0")

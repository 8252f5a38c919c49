"""Run a seeded workload, and cut the power before every change of the disk.

Each cut is made on a copy: a second broker recovers from it and is drained, the ledger judges the
result, and the workload goes on. Now and then the workload's own broker loses power, is killed or
is stopped, so the steps of recovery and of a clean stop are crash points too.

The threads that write and read page files run late, and reads end in any order. In some lives,
they fail now and then. A cut can't show what that does to the broker
that lives on, so the last one is drained too, without a restart.
"""

import errno
import itertools
import os
from collections import Counter
from random import Random

from storage.simulation.client import Client
from storage.simulation.disk import SimulatedDisk
from storage.simulation.ledger import DEAD_LETTERS, Broken, Found, Ledger, require
from storage.simulation.node import SimulatedNode, pause_if_in_worker, recover

from amqp_server.broker.salvage import check_definitions
from amqp_server.persistence.errors import StorageError
from amqp_server.persistence.invariants import check_store
from amqp_server.persistence.page_files import at_once
from amqp_server.runtime.clock import Clock
from amqp_server.server.storage.storage import Storage

_ALL_DUE_MS = 2000  # longer than any delay, retry or TTL, and than the pause after a failed read
_LARGE_CUT_INTERVAL = 25  # with large bodies, a cut copies megabytes


def let_all_fall_due(broker):
    """For a broker with no threads, whose journal goes nowhere. A retry may expire in its turn."""
    scheduler, journal = broker.scheduler, broker.store.journal
    for _ in range(2):
        scheduler.now_ms += _ALL_DUE_MS
        while scheduler.next_timer_ms() <= scheduler.now_ms + 1 or not scheduler.chores.is_idle():
            scheduler.now_ms += 1
            scheduler.run_timers()
            scheduler.chores.take_turn(0)
            scheduler.run_jobs()
            if journal.is_congested():
                journal.cut()
                journal.mark_synced(journal.position())


def drain(broker):
    """What each queue delivers.

    Dead letters are taken first: a get would expire a message that the timers have overlooked.
    """
    queues = broker.vhosts["/"].queues
    return {
        name: [
            Found((message := delivery.hand_over()).body, message.header, delivery.redelivered)
            for delivery in iter(queues[name].local.next_delivery, None)
        ]
        for name in sorted(queues, key=lambda name: name not in DEAD_LETTERS)
    }


def require_invariants(store):
    problems = check_store(store) + check_definitions(store)
    require(not problems, f"broken invariant: {problems}")


class Simulation:
    def __init__(
        self, seed, disk_class=SimulatedDisk, checkpoints=True, large=False, storage_class=Storage
    ):
        self.seed = seed
        self.failures = Counter()
        self.crash_points = Counter()  # by the operation that they came before
        self.recovery_crash_points = 0
        self.ledger = Ledger()
        self._random = Random(seed)
        self._numbers = itertools.count(1)
        self._checkpoints = checkpoints
        self._large = large
        self._storage_class = storage_class
        self._read_failure_rate = self._write_failure_rate = 0
        self._now_ms = 0
        self._clock = Clock(lambda: self._now_ms / 1000, lambda: 1_800_000_000.0)
        self.disk = disk_class()

    def run(self, lives=4, steps=500):
        try:
            for left in reversed(range(lives)):
                self._live(self._random.randrange(steps // 10, steps), is_last=not left)
        except Exception as error:
            error.add_note(f"in seed {self.seed}, after {self.crash_points.total()} crash points")
            raise
        return self

    def _before_read(self, name):
        pause_if_in_worker()
        if name.startswith("pages") and self._random.random() < self._read_failure_rate:
            self.failures["reads"] += 1
            code = self._random.choice([errno.EIO, errno.EMFILE, errno.ENOMEM])
            raise OSError(code, os.strerror(code))

    def _check_invariants(self, node):
        rate, self._read_failure_rate = self._read_failure_rate, 0
        require_invariants(node.broker.store)
        self._read_failure_rate = rate

    def _before_change(self, operation):
        pause_if_in_worker()
        if not self._large or not self._random.randrange(_LARGE_CUT_INTERVAL):
            self._crash_point(operation)
        is_extent = operation.startswith(("write pages", "create pages"))
        if is_extent and self._random.random() < self._write_failure_rate:
            self.failures["writes"] += 1
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _crash_point(self, operation):
        self.crash_points[operation.split("-")[0]] += 1
        try:
            self.ledger.check(self._drained(self.disk.after_power_loss(self._luck())))
        except (Broken, StorageError) as error:
            raise Broken(f"{error} (with a cut before {operation})") from error

    def _luck(self):
        return Random(f"{self.seed} {self.crash_points.total()}")

    def _drained(self, disk):
        broker = recover(disk, self._clock.now_ms())
        let_all_fall_due(broker)
        return drain(broker)

    def _live(self, steps, is_last):
        self.disk.before_change, self.disk.before_read = self._before_change, self._before_read
        before = self.crash_points.total()
        node = SimulatedNode(self.disk, self._clock, self._storage_class)
        self.recovery_crash_points += self.crash_points.total() - before
        try:
            self.ledger.restart(self._drained(SimulatedDisk(self.disk.contents())))
            self._crash_point("serving")
            self._check_invariants(node)
            self._read_failure_rate = self._random.choice([0, 0, 0.05, 0.3])
            self._write_failure_rate = self._random.choice([0, 0, 0.3])
            cached_share = self._random.choice([0, 0.5, 0.9])
            self.disk.is_cached = lambda: self._random.random() < cached_share
            self._serve(node, steps)
            self._read_failure_rate = self._write_failure_rate = 0
            node.resume_paging()
            self._check_invariants(node)
            if is_last and self._checkpoints:
                self._require_all_delivered(node)
                node.kill()
                return
        except BaseException:
            node.kill()
            raise
        ends = ["power loss", "power loss", "kill", "kill", "stop"]
        self._end(node, self._random.choice(ends) if self._checkpoints else "kill")

    def _require_all_delivered(self, node):
        """Also what is transient, and what the client held when it left."""
        node.connection.abort("the workload is over")
        for _ in range(3):  # a failed read is tried again, then a retry ends, then it expires
            self._now_ms += _ALL_DUE_MS
            node.settle()
            while node.broker.scheduler.next_timer_ms() <= self._clock.now_ms() + 1:
                self._now_ms += 1  # background work waits that long for a busy disk
                node.settle()
        self._check_invariants(node)
        self.disk.before_change = lambda operation: None  # the ledger doesn't know of these gets
        pager = node.broker.store.pager
        pager.files.submit = pager.reads.submit = at_once
        for _ in range(2):  # a read that was made ahead may have failed
            pager.reads.sweep()
        self.ledger.check(drain(node.broker), has_restarted=False)

    def _serve(self, node, steps):
        random, client = self._random, Client(self.ledger, self._random, self._numbers)

        def turn():
            self._now_ms += random.choice([0, 0, 1, 1, 3, 120])
            sent, client.unsent = client.unsent, b""
            client.receive(node.turn(sent))

        def checkpoint():
            node.storage.checkpoints.start_if_worth(0)
            if random.random() < 0.3:  # so that it is captured with a dead letter on its way
                while node.storage.checkpoints.is_running and not checkpoint_worker.is_busy():
                    client.cause_a_death()
                    node.workers["pages"].step()
                    node.workers["reads"].step()
                    turn()

        def large_burst():
            client.publish_large_burst()
            turn()
            self._now_ms += _ALL_DUE_MS

        checkpoint_worker = node.workers["checkpoint"]
        journal_step = node.workers["journal"].step
        while client.is_waiting():
            turn()
            journal_step()
        weights = {
            client.act: 14,
            turn: 6,
            journal_step: random.choice([1, 4, 8]),
            checkpoint_worker.step: random.choice([1, 4, 12]),
            node.workers["pages"].step: random.choice([0.5, 4, 12]),
            lambda: node.workers["reads"].step(choose=random.choice): random.choice([1, 4, 12]),
            node.resume_paging: 1,
            checkpoint: random.choice([0.1, 0.5]) * self._checkpoints,
            lambda: self._check_invariants(node): 1,
        }
        actions = random.choices(list(weights), weights.values(), k=steps)
        for _ in range(2 * self._large):
            actions.insert(random.randrange(steps), large_burst)
        for action in actions:
            action()
        if random.random() < 0.7:  # or too few lives would end in a torn write
            self._start_a_write(client, turn, journal_step)

    def _start_a_write(self, client, turn, journal_step):
        def is_writing():
            files = self.disk.files
            return any(files[name].pending for name in files if name.startswith("journal"))

        for _ in range(20):
            if not is_writing():
                for step in client.act, client.act, client.act, turn, journal_step:
                    step()

    def _end(self, node, how):
        if how == "stop":
            node.stop()
        else:
            node.kill()
        self._crash_point("ending")
        if how == "power loss":
            self.disk = self.disk.after_power_loss(self._luck())

"""A machine: a disk and a way to etcd that outlast each run of its node, and their faults."""

import errno
from collections import deque
from contextlib import contextmanager, suppress

import trio
from cluster.simulation.client import Client
from cluster.simulation.copies import live_slots, read_number, synced_numbers
from cluster.simulation.etcd import EtcdConnection
from cluster.simulation.ledger import require
from cluster.simulation.node import SimulatedClusterNode
from storage.simulation.disk import SimulatedDisk

from amqp_server.broker.salvage import check_definitions
from amqp_server.cluster.links.messages import DISCARD
from amqp_server.cluster.placement import SLOW, WELL
from amqp_server.persistence import page_files
from amqp_server.persistence.copying import is_damaged
from amqp_server.persistence.invariants import check_store
from amqp_server.persistence.recovery import STAMP_NAME
from amqp_server.server.settings import StartupError

_SLOW_SYNC_S = 1.5


class _PowerLoss(Exception):
    pass


def _lose_power_at_sync(operation):
    if operation.startswith("sync") and operation != "sync directory":
        raise _PowerLoss


class Machine:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.node = self.client = None  # while it runs
        self.id = None  # of its directory
        self.disk, self.disk_state = SimulatedDisk(), WELL
        self.read_error_share = 0
        self.damaged = set()  # the numbers of the messages whose bytes were changed here
        self.backups = []
        self.has_joined = False
        self.is_refusing = False  # its port, whether it runs or not
        self.etcd = EtcdConnection(world.etcd)
        self.sockets = []
        self._synced_s = 0
        self._held, self._numbers, self._synced = None, {}, set()

    def __repr__(self):
        return self.name

    # Running

    def start(self):
        self.disk.before_read = self._before_read
        self.disk.is_cached = self._is_cached
        self.node = SimulatedClusterNode(self)
        self.id, self.client = self.node.cluster.disk, Client(self)
        self.is_refusing, self._held, self._numbers = False, None, {}
        self.world.nursery.start_soon(self._run, self.node)

    async def _run(self, node):
        try:
            await node.run()
        except* StartupError:  # it exits, and may be started again
            if node is self.node:
                self.crash()

    def shut_down(self):
        if self.node:
            self.node.kill()
        self.node = self.client = None
        for sock in list(self.sockets):
            sock.snap(self.world.random)
            sock.close()

    @property
    def is_paused(self):
        return self.etcd.is_paused

    def pause(self, is_paused=True):
        self.etcd.is_paused = is_paused
        self.etcd.wake()

    def is_ready(self):
        return self.node is not None and self.node.is_ready()

    def turn(self):
        self._held = None
        self.node.loop.turn(0.0)
        self.has_joined |= self.node.is_ready()

    def reaches(self, other):
        return frozenset([self, other]) not in self.world.partitions

    def arrivals(self):
        """The sockets that have something for it to read."""
        waiting = [each for each in self.sockets if each.inbox or each.is_ended]
        watchers = self.node.loop.watchers
        return [it for it in waiting if it.fileno() in watchers and self.reaches(it.other_machine)]

    def receive(self, sockets, is_all=True):
        """Run a turn with what has arrived, or with only what the other end sent first."""
        for sock in sockets:
            if is_all and len(sock.inbox) > 1:
                sock.inbox = deque([b"".join(sock.inbox)])
            self.node.loop.paced.append(self.node.loop.watchers[sock.fileno()])
        self.turn()

    def can_sync(self):
        is_due = self.disk_state == SLOW and trio.current_time() >= self._synced_s + _SLOW_SYNC_S
        return bool(self.node.writes) and (self.disk_state == WELL or is_due)

    def sync(self):
        self._synced_s = trio.current_time()
        self.node.writes.popleft()()

    # Its copy of the queue

    @property
    def queue(self):
        return self.node and self.node.cluster.roles.queues.get(self.world.queue_id)

    @property
    def leader(self):
        """Its `LeaderQueue`, while it thinks that it leads."""
        return self.queue and self.queue.failover.leader

    @property
    def copy(self):
        return self.node and self.node.cluster.roles.copies.get(self.world.queue_id)

    @property
    def incarnation(self):
        return self.node and self.node.cluster.members.me.incarnation

    @contextmanager
    def _reading_well(self):
        share, self.read_error_share = self.read_error_share, 0
        yield
        self.read_error_share = share

    def held(self):
        """The number of each message in its copy, by role and sequence number."""
        if self._held is None:
            self._held = {}
            for role, backlog, page, slot in live_slots(self.copy):
                place = role, page.seq(slot)
                if place not in self._numbers:
                    with self._reading_well():
                        number = read_number(backlog, page, slot)
                    self._numbers[place] = self.world.ledger.on_stored(place, number)
                self._held[place] = self._numbers[place]
        return self._held

    def numbers(self):
        return set(self.held().values())

    def holds(self, number):
        return number in self.numbers()

    def unsynced(self, numbers):
        """Those that a power loss could take. The disk is read only if some are new to it."""
        if not numbers <= self._synced:
            self._synced = synced_numbers(self.disk, self.world.queue_id)
        return numbers - self._synced

    def is_told_to_discard(self):
        return any(each[:1] == [DISCARD] for sock in self.sockets for each in sock.messages())

    def known_damage(self):
        """The messages that its node has found it can't read."""
        slots = live_slots(self.copy)
        places = [(role, page.seq(at)) for role, _, page, at in slots if is_damaged(page, at)]
        return {self.held()[place] for place in places}

    def safely_held(self):
        """What no power loss, damage or discard that is under way can take from it."""
        if self.is_told_to_discard():
            return set()
        synced = synced_numbers(self.disk, self.world.queue_id) - self.damaged
        return synced & self.numbers() if self.node else synced

    def check_store(self):
        store = self.node.broker.store
        with self._reading_well():
            problems = check_definitions(store) + ([] if self.damaged else check_store(store))
        require(not problems, f"the store of {self} is unsound: {problems}")

    # Faults

    def _is_cached(self):
        return not self.read_error_share and self.world.random.random() < 0.5

    def _before_read(self, name):
        may_fail = self.read_error_share and name.startswith(page_files.PREFIX)
        if may_fail and self.world.random.random() < self.read_error_share:
            raise OSError(errno.EIO, "Input/output error")

    def crash(self):
        """The power fails, in the middle of a write if there is one."""
        self.disk.before_change = _lose_power_at_sync
        if self.node.writes:
            with suppress(_PowerLoss):
                self.node.writes[0]()
        self.shut_down()
        self.disk = self.disk.after_power_loss(self.world.random)
        self.disk_state, self.read_error_share, self._held = WELL, 0, None
        self._synced = set()
        self.pause(False)
        self.world.ledger.on_power_loss()

    def back_up(self):
        self.backups.append(self.disk.after_power_loss(self.world.random).contents())

    def put_back(self, files, has_stamp=True):
        """It stops, and its directory goes back. Without its stamp, it is sure to notice that."""
        self.crash()
        self.disk = SimulatedDisk(
            {k: it for k, it in files.items() if has_stamp or k != STAMP_NAME}
        )
        self.world.ledger.on_disk_harmed(self, is_noticed=not has_stamp)

    def damage(self):
        """Change a byte of some messages that are only on its disk. Say whether there were any."""
        paged = [it[1:] for it in live_slots(self.copy) if not it[2].in_memory(it[3])]
        unwritten = self.node.broker.store.pager.files.unwritten
        paged = [it for it in paged if it[1].extent_of(it[2]) not in unwritten]
        if not paged:
            return False
        _, page, slot = self.world.random.choice(paged)
        extent, held = page.extent_of(slot), self.held()
        seqs = range(page.seq(extent.first), page.seq(0) + extent.end)
        self.damaged |= {number for (_, seq), number in held.items() if seq in seqs}
        inode = self.disk.files[page_files.file_name(extent.file)]
        inode.data[extent.offset] ^= 1
        inode.synced, inode.pending = bytes(inode.data), []
        self.world.ledger.on_damage(self)
        return True

"""One run of the shipped `ClusterNode`, whose turns and disk writes happen when they are told to.

Its Trio tasks are the shipped ones too: joining, the lease, the watch, proposals and rebuilds.
"""

from collections import deque
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import trio
from cluster.simulation.etcd import PREFIX
from cluster.simulation.network import connect
from storage.simulation.node import BUDGET_BYTES, PAGE_FILE_BYTES, count_steps

from amqp_server.cluster.cluster import Cluster
from amqp_server.cluster.etcd.client import EtcdError
from amqp_server.cluster.node import ClusterNode
from amqp_server.persistence.recovery import open_store
from amqp_server.runtime.clock import Clock
from amqp_server.runtime.loop import Loop
from amqp_server.runtime.worker import Worker
from amqp_server.server.node import Node
from amqp_server.server.storage.storage import Storage
from amqp_server.wire.errors import AmqpError

_CLOCK_ERRORS_S = {"b": 3600, "d": -3600}


class WaitingWorker(Worker):
    """It has no thread. Its tasks wait in a list that all of a node's workers share."""

    def __init__(self, writes, name, mailbox, _max_threads):
        super().__init__(name, mailbox)
        self._writes = writes

    def start(self, task, done):
        self._writes.append(lambda: self.report(done, task()))


class SimulatedCluster(Cluster):
    """It dials and accepts simulated sockets."""

    async def _accept(self):
        async for sock in self.node.backlog:
            self._add_link(sock, None)

    async def _dial(self, member):
        machine = self.node.machine
        other = machine.world.machine_named(member.host)
        if other.node and not machine.is_paused and machine.reaches(other):
            ours, theirs = connect(machine, other)
            other.node.port.send_nowait(theirs)
            self._add_link(ours, member)
        await trio.sleep(0.05)
        self._dialling.discard(member.disk)


class _NodeWithoutThreads(Node):
    """It has no listeners either, and doesn't watch the real machine's memory and disk."""

    def __init__(self, _settings, disk, _ports, clock):
        store = open_store(disk, BUDGET_BYTES, PAGE_FILE_BYTES)
        self.broker = self._restore(store, clock.now_ms(), None)
        count_steps(self.broker.scheduler.chores)
        self.loop = Loop(self.broker.scheduler, clock)
        self.writes = deque()
        self.storage = Storage(store, self.loop, partial(WaitingWorker, self.writes))
        self.loop.before_sending = self.storage.step
        self.links = SimpleNamespace(all=[])

    def listen(self):
        pass


class SimulatedClusterNode(ClusterNode, _NodeWithoutThreads):
    def __init__(self, machine):
        self.machine = machine
        self._commands = []
        self.port, self.backlog = trio.open_memory_channel(float("inf"))
        options = SimpleNamespace(
            name=machine.name,
            host=machine.name,
            socket=SimpleNamespace(getsockname=lambda: (machine.name, 0)),
            etcd_urls=["simulated"],
            etcd_prefix=PREFIX,
            etcd_tls=machine.etcd,  # see `edges`
            accept_tls=None,
            dial_tls=None,
            lease_s=3,
            secret=b"secret",
            secret_digest=str.encode,
        )
        wall_s = 1e9 + _CLOCK_ERRORS_S.get(machine.name, 0)
        clock = Clock(trio.current_time, lambda: wall_s + trio.current_time())
        super().__init__(None, machine.disk, [], clock, options)

    async def run(self):
        try:
            await self._take_part()
        finally:
            self.loop.close()

    def kill(self):
        for scope in self._tasks, *self._commands:
            scope.cancel()

    def is_ready(self):
        return self._ready.is_set()

    def has_work(self):
        return self.loop.has_work() or bool(self.loop.poller.poll(0))

    def operate(self, command):
        """Start an operator's command, which may well fail."""

        async def attempt():
            with scope, suppress(AmqpError, EtcdError):
                await command()

        self._commands.append(scope := trio.CancelScope())
        self.machine.world.nursery.start_soon(attempt)

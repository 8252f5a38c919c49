"""A cluster with one queue, whose every step the caller chooses.

Time stands still between ticks. Bytes cross a link and writes reach a disk only in `flow`, or when
a machine is told so. etcd answers at once, unless it is stalled or a machine's way to it is late.
"""

from contextlib import suppress
from functools import partial
from random import Random

import trio
import trio.testing
from cluster.simulation.edges import simulated_edges
from cluster.simulation.etcd import EMPTY, EtcdServer
from cluster.simulation.ledger import Broken, Ledger, require
from cluster.simulation.machine import Machine

from amqp_server.broker.definitions import QueueDefinition
from amqp_server.broker.policies import Policy
from amqp_server.cluster.etcd.cluster_state import placement_in
from amqp_server.cluster.queues.roles import TICKS_PER_S
from amqp_server.wire.errors import AmqpError
from amqp_server.wire.tables import Table

QUORUM = "quorum"  # in place of a policy
_MAX_ROUNDS = 1000
_ROUNDS_PER_TICK = 200
# A message that is returned waits in another backlog, and so gets other sequence numbers.
_RETRIES = {"x-delayed-retry-type": "returned", "x-delayed-retry-min": 300}
_RETRIES |= {"x-delayed-retry-max": 600}


def mirrored(mode, parameter=None):
    if mode is None:
        return {"ha-sync-mode": "automatic"}
    return {"ha-mode": mode} | ({} if parameter is None else {"ha-params": parameter})


class World:
    """The queue is declared on machine a."""

    def __init__(self, policy, size=3, is_durable=True, seed=0):
        self.is_quorum, self.is_durable = policy == QUORUM, is_durable
        self.seed, self.random = seed, Random(f"world {seed}")
        self.ledger = Ledger(self)
        self.etcd = EtcdServer(self.random, self.ledger.on_etcd_change)
        self.partitions = set()  # the pairs of machines between which nothing moves
        self.machines = [Machine(self, name) for name in "abcde"[:size]]
        self.queue_id = self.nursery = self._home = None
        self._first_policy, self._clock = policy, trio.testing.MockClock()

    def play(self, story):
        """Start the cluster, and then await `story()`. An error of any task is raised bare."""
        with simulated_edges(self.seed, self.refuses_connections):
            try:
                trio.run(self._play, story, clock=self._clock)
            except BaseExceptionGroup as error:
                while isinstance(error, BaseExceptionGroup):
                    error = error.exceptions[0]
                error.add_note(f"with seed {self.seed}")
                raise error from None

    async def _play(self, story):
        async with trio.open_nursery() as self.nursery:
            try:
                await self._found()
                await story()
            finally:
                for machine in self.machines:
                    machine.shut_down()

    async def _found(self):
        first = self.machines[0]
        for machine in self.machines:
            machine.start()
            await self.run_until(machine.is_ready, "a node doesn't start")

        def declare():
            vhost, kind = first.node.broker.vhosts["/"], QUORUM if self.is_quorum else "classic"
            arguments = Table.of(_RETRIES)
            definition = QueueDefinition("/", "queue", kind, self.is_durable, False, arguments)
            vhost.add_queue(queue := first.node.broker.make_queue(vhost, definition))
            self.queue_id, self._home = queue.id, queue.home

        if not self.is_quorum:
            self.set_policy(first, self._first_policy)
            await self.flow()
        first.node.operate(lambda: first.node.change(declare))
        await self.run_until(lambda: all(each.queue for each in self.machines), "no queue")
        await self.run()

    async def refuses_connections(self, member):
        return self.machine_named(member.host).is_refusing

    # What there is

    def machine_named(self, name):
        return next(machine for machine in self.machines if machine.name == name)

    def running(self):
        return [machine for machine in self.machines if machine.node and not machine.is_paused]

    def leaders(self):
        return [machine for machine in self.machines if machine.leader]

    @property
    def placement(self):
        """As etcd has it."""
        entry = self.etcd.entry(f"placements/{self.queue_id}")
        return placement_in(entry) if entry else self._home

    def in_sync(self):
        return [machine for machine in self.machines if machine.id in self.placement.in_sync]

    # What an operator does

    def set_policy(self, machine, definition):
        node, policy = machine.node, Policy("mirrors", "queue", definition)
        node.operate(lambda: node.change(lambda: node.broker.vhosts["/"].set_policy(policy)))

    def promote(self, machine):
        """Say whether the queue is down there, with a copy to promote."""
        maintenance = machine.node.cluster.maintenance
        if is_possible := bool(maintenance.queues_to_promote()):
            self.ledger.promoted.add(machine.id)
            machine.node.operate(maintenance.promote)
        return is_possible

    def forget(self, wiped):
        """Tell a rebuild not to wait for that machine's directory."""
        name = f"{wiped.name}~{wiped.id[:6]}"
        for machine in self.running():
            for each in name, wiped.name:
                rebuild = machine.node.cluster.rebuild
                with suppress(AmqpError):
                    if rebuild.disk_to_forget(each) == wiped.id:
                        machine.node.operate(partial(rebuild.forget, each))

    # Faults that concern more than one machine

    def wipe(self, machine):
        """Return the machine that comes back under its name."""
        machine.crash()
        at = self.machines.index(machine)
        self.machines[at] = Machine(self, machine.name)
        self.ledger.on_disk_harmed(machine, is_noticed=True)
        return self.machines[at]

    def lose_etcd(self, snapshot=EMPTY):
        self.ledger.on_etcd_loss()
        self.etcd.go_back(snapshot)

    # Progress

    async def react(self):
        """Run tasks and turns until each waits for a link, a disk, etcd or the clock."""
        for _ in range(_MAX_ROUNDS):
            if trio.lowlevel.current_statistics().tasks_runnable:
                await trio.testing.wait_all_tasks_blocked()
            busy = [machine for machine in self.running() if machine.node.has_work()]
            if not busy:
                return self.ledger.check()
            for machine in busy:
                machine.turn()
        raise Broken("no convergence: a node never comes to rest")

    async def flow(self, machines=None):
        """Deliver and sync until nothing moves. No time passes, unless that takes very long.

        Two nodes whose disks have just turned slow pass a queue to and fro until one renews its
        lease, and so tells the other.
        """
        for count in range(1, _MAX_ROUNDS):
            await (self.react() if count % _ROUNDS_PER_TICK else self.tick())
            is_quiet = True
            for machine in self.running():
                if machines is None or machine in machines:
                    arrivals, can_sync = machine.arrivals(), machine.can_sync()
                    if can_sync:
                        machine.sync()
                    if arrivals or can_sync:
                        machine.receive(arrivals)
                        is_quiet = False
            if is_quiet:
                return
        raise Broken("no convergence: the nodes never stop talking")

    async def tick(self):
        self._clock.jump(1 / TICKS_PER_S)
        self.etcd.tick()
        await trio.testing.wait_all_tasks_blocked()
        for machine in self.running():
            machine.turn()
        await self.react()

    def let_etcd_through(self, machines=None):
        """Answer the late requests of these machines, and show them all that has happened."""
        connections = [machine.etcd for machine in machines or self.machines]
        for request in [each for each in self.etcd.requests if each.connection in connections]:
            self.etcd.answer(request)
        for connection in connections:
            connection.allow_events(self.etcd.now.revision)

    async def run(self, ticks=1):
        await self.flow()
        for _ in range(ticks):
            await self.tick()
            await self.flow()

    async def run_until(self, condition, complaint, ticks=120):
        await self.flow()
        for _ in range(ticks):
            if condition():
                return
            await self.run()
        require(condition(), f"no convergence: {complaint}")

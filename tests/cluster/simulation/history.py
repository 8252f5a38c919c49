"""One seeded history: random steps and faults, then calm, in which the cluster must converge."""

from functools import partial
from inspect import isawaitable
from random import Random

from cluster.simulation.world import QUORUM, World, mirrored

from amqp_server.broker.queues.backend import ACKNOWLEDGE, FAIL, RETURN
from amqp_server.cluster.placement import HUNG, SLOW, WELL
from amqp_server.cluster.replication.replication import STALL_TICKS

_STEPS = 300
_POLICIES = [
    mirrored(None),
    mirrored("exactly", 2),
    mirrored("exactly", 2),
    mirrored("exactly", 3),
    mirrored("all"),
    mirrored("nodes", ["b", "c"]),
]
# A node's memory holds 12,000 bytes of messages, and a chunk of a catch-up is 1 MiB.
_SIZES = [*[0, 40, 300, 1500] * 4, 5000, 20_000]
_LARGE_SIZES = [*_SIZES, 1_100_000]
_PROGRESS = {"receive": 20, "sync": 12, "answer": 4, "watch": 4, "tick": 4, "mend": 8, "flow": 4}
_PROGRESS |= {"publish": 14, "consume": 5, "settle": 6, "race": 6, "run_well": 4}
_FAULTS = ["crash", "pause", "expire", "depose", "snap", "partition", "suspect", "delay_etcd"]
_FAULTS += ["lose_request", "drain", "change_policy", "ail", "fail_reads", "heal", "checkpoint"]
_FAULTS += ["restart", "cut_off_newcomer"]
# Each history has the faults of one of these too, which lose data and are rarer.
_DISK_LOSSES = {"wipe": 0.2, "back_up": 2, "restore": 0.4, "put_back": 0.6, "promote": 2}
_ETCD_LOSSES = {"restore_etcd": 0.5, "empty_etcd": 0.1}
_LOSSES = [{}, {}, _DISK_LOSSES, _DISK_LOSSES | _ETCD_LOSSES, {"damage": 2}]


class History:
    def __init__(self, seed):
        random = self.random = Random(seed)
        policy = QUORUM if random.random() < 0.3 else random.choice(_POLICIES)
        is_durable = policy == QUORUM or random.random() < 0.9
        self.world = World(policy, random.choice([3, 3, 3, 4]), is_durable, seed)
        self._sizes = _LARGE_SIZES if random.random() < 0.05 else _SIZES
        self._wiped = []

    def run(self):
        """Return counts of what happened."""
        self.world.play(self._play)
        return self.world.ledger.counts

    async def _play(self):
        random, world = self.random, self.world
        self._first_revision = world.etcd.now.revision
        weights = {step: it * random.choice([0.3, 1, 1, 2]) for step, it in _PROGRESS.items()}
        weights |= {step: random.choice([0, 0, 0.3, 1, 2]) for step in _FAULTS}
        weights["cut_off_newcomer"] *= 5  # it seldom finds one
        weights["wait"] = random.choice([0, 0.3, 1])
        for step, share in random.choice(_LOSSES).items():
            weights[step] = share * random.choice([0.3, 1, 2])
        is_etcd_slow = random.random() < 0.4
        for step in random.choices(list(weights), weights.values(), k=_STEPS):
            running = world.running()
            for machine in running if is_etcd_slow else []:
                machine.etcd.is_late = machine.is_ready()
            result = getattr(self, step)(random.choice(running)) if running else self.mend(None)
            if isawaitable(result):
                await result
            await world.react()
        await self._calm()
        await self._check_hung_disks_are_left_out()
        await self._check_convergence()
        world.ledger.check_all_delivered()

    def _any_machine(self):
        return self.random.choice(self.world.machines)

    # Progress

    def receive(self, machine):
        if arrivals := machine.arrivals():
            machine.receive([self.random.choice(arrivals)], is_all=self.random.random() < 0.3)

    def sync(self, machine):
        if machine.can_sync():
            machine.sync()

    def flow(self, _):
        return self.world.flow([it for it in self.world.machines if self.random.random() < 0.7])

    async def race(self, machine):
        """The leader is quick, and another node gets on by a step."""
        self.publish(
            self.random.choice([it for it in self.world.running() if it.leader] or [machine])
        )
        await self.world.flow(self.world.leaders())
        if machine.node:
            self.receive(machine)
            self.sync(machine)

    def run_well(self, _):
        self.world.let_etcd_through()
        return self.world.run()

    def tick(self, _):
        return self.world.tick()

    async def wait(self, machine):
        for _ in range(self.random.randint(1, STALL_TICKS + 2)):
            await self.random.choice([self.tick, self.run_well])(machine)

    def answer(self, _):
        if self.world.etcd.requests:
            self.world.etcd.answer(self.random.choice(self.world.etcd.requests))

    def watch(self, machine):
        machine.etcd.allow_events(self.world.etcd.now.revision - self.random.choice([0, 0, 1, 2]))

    def checkpoint(self, machine):
        machine.check_store()
        machine.node.now(machine.node.storage.checkpoints.start)

    def mend(self, _):
        self._mend(self._any_machine())

    def _mend(self, machine):
        world = self.world
        machine.pause(False)
        machine.etcd.is_late = machine.is_refusing = False
        world.let_etcd_through([machine])
        world.partitions = {pair for pair in world.partitions if machine not in pair}
        # An empty directory would found a new cluster in an empty etcd.
        if machine.node is None and (machine.has_joined or world.etcd.entry("id/")):
            machine.start()

    # Clients

    def publish(self, machine):
        machine.client.publish(self.random.random() < 0.7, self.random.choice(self._sizes))

    def consume(self, machine):
        client = machine.client
        subscribe = partial(client.subscribe, self.random.choice([1, 3]))
        self.random.choice([client.get, client.get, subscribe, client.unsubscribe])()

    def settle(self, machine):
        if unsettled := machine.client.unsettled:
            how = self.random.choice([ACKNOWLEDGE, ACKNOWLEDGE, RETURN, FAIL])
            machine.client.settle(how, self.random.randrange(len(unsettled)))

    # Faults of nodes and links

    def crash(self, machine):
        machine.crash()
        machine.is_refusing = self.random.random() < 0.5
        if self.random.random() < 0.5:
            self.world.etcd.expire(machine.id)

    def restart(self, machine):
        machine.crash()
        self._mend(machine)

    def pause(self, machine):
        machine.pause()

    def snap(self, machine):
        if machine.sockets:
            self.random.choice(machine.sockets).snap(self.random)

    def partition(self, machine):
        self.world.partitions.add(frozenset([machine, self._any_machine()]))
        if self.random.random() < 0.5:
            self.snap(machine)

    def cut_off_newcomer(self, _):
        """The link breaks to a mirror that is about to join the in-sync set."""
        for machine in self.world.leaders():
            sessions, in_sync = machine.leader.machine.sessions, machine.queue.placement.in_sync
            for sock in machine.sockets:
                if sock.other_machine.id in sessions.keys() - in_sync.keys():
                    sock.snap(self.random)

    def suspect(self, machine):
        """A firewall makes a running node look dead."""
        machine.is_refusing = True
        for sock in machine.sockets:
            sock.snap(self.random)

    # Faults of etcd

    def expire(self, _):
        self.world.etcd.expire(self._any_machine().id)

    def depose(self, _):
        """The leader's lease ends, and it is the last to learn of that."""
        for machine in self.world.leaders():
            machine.etcd.is_late = True
            self.world.etcd.expire(machine.id)

    def delay_etcd(self, machine):
        machine.etcd.is_late = True

    def lose_request(self, _):
        if self.world.etcd.requests:
            self.world.etcd.requests.pop()

    def restore_etcd(self, _):
        """Most often to a late revision, which only some nodes can tell."""
        history = self.world.etcd.history
        snapshots = [each for each in history if each.revision >= self._first_revision]
        if snapshots and all(machine.has_joined for machine in self.world.machines):
            self.world.lose_etcd(self.random.choice(snapshots[-self.random.choice([5, 15, 999]) :]))

    def empty_etcd(self, _):
        if all(machine.has_joined for machine in self.world.machines):
            self.world.lose_etcd()

    # Faults of disks

    def ail(self, machine):
        machine.disk_state = self.random.choice([SLOW, HUNG])

    def fail_reads(self, machine):
        machine.read_error_share = self.random.choice([0.3, 1])

    def heal(self, machine):
        machine.disk_state, machine.read_error_share = WELL, 0

    def damage(self, machine):
        if not any(each.damaged for each in self.world.machines):
            self.world.ledger.counts["damaged_pages"] += machine.damage()

    def wipe(self, machine):
        if machine.has_joined and len(self._wiped) < 2:
            self._wiped.append(machine)
            self.world.wipe(machine)

    def back_up(self, machine):
        if machine.is_ready():
            machine.back_up()

    def restore(self, machine):
        self.put_back(machine, has_stamp=False)

    def put_back(self, machine, has_stamp=True):
        if machine.backups:
            machine.put_back(self.random.choice(machine.backups[-2:]), has_stamp)

    # An operator

    def promote(self, machine):
        if machine.is_ready():
            self.world.promote(machine)

    def drain(self, machine):
        if machine.is_ready():
            cluster = machine.node.cluster
            is_draining = not cluster.members.me.is_draining
            machine.node.operate(partial(cluster.maintenance.set_draining, is_draining))

    def change_policy(self, machine):
        if machine.is_ready() and not self.world.is_quorum:
            self.world.set_policy(machine, self.random.choice(_POLICIES))

    # The end

    def _keep_all_running(self):
        """Say whether all are ready, but for those that wait for a hung disk."""
        world = self.world
        for machine in world.machines:
            self._mend(machine)
        for wiped in self._wiped if world.etcd.entry("rebuild/wanted") else []:
            world.forget(wiped)
        return not world.etcd.entry("rebuild/wanted") and all(
            machine.disk_state == HUNG
            or (machine.is_ready() and machine.node.cluster.members.trouble is None)
            for machine in world.machines
        )

    async def _calm(self):
        """Every node runs and reaches every other. Slow and hung disks stay so."""
        world = self.world
        for machine in world.machines:
            machine.read_error_share = 0
        self._keep_all_running()
        await world.run(4)
        await world.run_until(self._keep_all_running, "a node doesn't start")
        for machine in world.running():
            machine.client.close()
            if machine.node.cluster.members.me.is_draining:
                self.drain(machine)

    def _confirms(self, machines):
        """Publish on these, and give the question whether each has had a confirm."""
        published = {machine: set() for machine in machines}

        def has_confirmed():
            waiting = [it for it in machines if not published[it] & self.world.ledger.confirmed]
            for machine in waiting:
                published[machine].add(machine.client.publish())
            return not waiting

        return has_confirmed

    async def _check_hung_disks_are_left_out(self):
        world = self.world
        working = [machine for machine in world.machines if machine.disk_state != HUNG]
        if working != world.machines and world.ledger.is_ordinary and world.is_durable:
            await world.run(2)
            rule = world.leaders()[0].queue.rule() if world.leaders() else None
            if rule and rule.copies > 1:
                fit = [each for each in working if each.name in (rule.names or [each.name])]
                has_readable_copy = any(
                    world.placement.in_sync.get(each.id) == each.incarnation for each in working
                )
                if len(fit) >= rule.min_copies and has_readable_copy:
                    await world.run_until(self._confirms(fit[:1]), "it waits for a hung disk")
        for machine in world.machines:
            machine.disk_state = WELL

    def _is_lost(self):
        """Whether the faults have left nothing of the queue."""
        world = self.world
        if not world.is_durable:
            return not any(machine.queue for machine in world.machines)
        return not world.in_sync() and not any(machine.copy for machine in world.machines)

    def _intact(self, machine):
        """What it holds, less the messages that are damaged anywhere."""
        damaged = set().union(*(each.damaged for each in self.world.machines))
        return {place: it for place, it in machine.held().items() if it not in damaged}

    def _has_converged(self):
        world = self.world
        if not self._keep_all_running():
            return False
        if self._is_lost():
            return True
        if not world.leaders() and not world.ledger.is_ordinary:
            any(world.promote(machine) for machine in world.machines)
        if len(world.leaders()) != 1:
            return False
        [leader], in_sync = world.leaders(), world.in_sync()
        rule = leader.queue.rule()
        wanted_count = len(rule.names or world.machines[: rule.copies])
        return (
            leader.leader.machine.is_at_rest()
            and len(in_sync) == len(world.placement.in_sync) == wanted_count
            and all(each.name in (rule.names or [each.name]) for each in in_sync)
            and all(self._intact(each) == self._intact(leader) for each in in_sync)
            and not any(each.held() for each in world.machines if each not in in_sync)
        )

    async def _check_convergence(self):
        world = self.world
        await world.run_until(self._has_converged, "the copies don't come to agree", 200)
        for machine in world.machines:
            machine.check_store()
        if self._is_lost():
            return
        await world.run_until(self._confirms(world.machines), "it confirms nothing")
        client = self._any_machine().client

        def is_drained():
            client.subscribe()
            while client.unsettled:
                client.settle()
            for machine in world.machines:
                if machine.client is not client:
                    machine.client.close()  # the answer to a get can come this late
            return self._has_converged() and all(
                machine.numbers() <= machine.known_damage() for machine in world.leaders()
            )

        await world.run_until(is_drained, "a consumer can't empty the queue", 200)
        for machine in world.machines:
            machine.check_store()
        world.ledger.counts["survived"] += 1
        world.ledger.counts["rebuilt"] += world.etcd.entry("base/") is not None

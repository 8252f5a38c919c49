"""One seeded history: random steps and faults, then calm, in which the cluster must converge."""

from collections import Counter
from random import Random

from cluster.simulation.ledger import Broken, require
from cluster.simulation.world import QUORUM, World, mirrored

from amqp_server.cluster.placement import HUNG, SLOW, WELL
from amqp_server.cluster.replication.replication import MAX_LAG_BYTES, STALL_TICKS

_STEPS = 400
_POLICIES = [
    mirrored(None),
    mirrored("exactly", 2),
    mirrored("exactly", 2),
    mirrored("exactly", 3),
    mirrored("all"),
    mirrored("nodes", ["b", "c"]),
]
_PROGRESS = {"receive": 30, "sync": 20, "watch": 8, "answer": 6, "tick": 4, "use": 12, "mend": 8}
_FAULTS = ["crash", "pause", "expire", "snap", "time_out", "wait", "drain", "change_policy"]
_FAULTS += ["suspect", "ail", "heal"]
# Each history has the faults of one of these too, which lose data and are rarer.
_DISK_LOSSES = {"wipe": 0.2, "restore": 0.3, "put_back": 0.5, "promote": 1}
_LOSSES = [{}, _DISK_LOSSES, _DISK_LOSSES | {"restore_etcd": 0.5, "empty_etcd": 0.1}]


class History:
    def __init__(self, seed, **options):
        self.seed, self.random = seed, Random(seed)
        is_quorum = self.random.random() < 0.3
        rule = QUORUM if is_quorum else self.random.choice(_POLICIES)
        is_durable = is_quorum or self.random.random() < 0.9
        self.world = World(rule, self.random.choice([3, 3, 4]), is_durable, seed, **options)

    def run(self):
        """Return counts of what happened."""
        random, world = self.random, self.world
        weights = {
            step: weight * random.choice([0.2, 1, 1, 2]) for step, weight in _PROGRESS.items()
        }
        weights |= {step: random.choice([0, 0.3, 1, 2]) for step in _FAULTS}
        for step, share in random.choice(_LOSSES).items():
            weights[step] = share * random.choice([0, 0.3, 1, 2])
        weights["save"] = random.choice([0, 2])
        weights["race"] = random.choice([0, 10, 30])
        weights |= {step: random.choice([0, 2, 6]) for step in ("flow", "run_well", "depose")}
        try:
            for step in random.choices(list(weights), weights.values(), k=_STEPS):
                running = world.running()
                getattr(self, step)(random.choice(running)) if running else self.mend(None)
                world.ledger.check()
            self._calm()
            self._check_hung_disks_are_left_out()
            has_survived = self._check_convergence()
            world.ledger.check_all_delivered()
        except Broken as error:
            raise Broken(f"seed {self.seed}: {error}") from None
        return Counter(
            confirms=world.ledger.confirms,
            leader_changes=world.placement.epoch if world.placement else 0,
            adoptions=world.ledger.adoptions,
            rebuilds=world.rebuilds,
            lasting_acks=len(world.ledger.saved_acks) if world.ledger.is_ordinary else 0,
            survived=has_survived,
        )

    # Progress

    def receive(self, node):
        if arrivals := self.world.arrivals(node):
            node.receive(self.random.choice(arrivals))

    def sync(self, node):
        if node.can_sync() and (node.store.state == WELL or self.random.random() < 0.2):
            node.store.sync_one()

    def flow(self, _):
        self.world.flow([node for node in self.world.running() if self.random.random() < 0.7])

    def race(self, node):
        """The leader and etcd are quick, and the other nodes get on by a step."""
        self.use(node)
        self.world.flow([each for each in self.world.running() if each.leader])
        self.answer(node)
        self.receive(node)
        self.sync(node)

    def run_well(self, _):
        self.world.run()

    def watch(self, node):
        node.see(self.random)

    def answer(self, _):
        if self.world.etcd.requests:
            self.world.swap(self.random.randrange(len(self.world.etcd.requests)))

    def tick(self, node):
        node.tick()

    def save(self, _):
        """A few quiet seconds, in which each copy saves what it has seen."""
        world = self.world
        world.flow()
        for node in world.running():
            node.look_at_copy()
        world.flow()
        if world.ledger.is_ordinary:
            copies = [world.every_node[disk] for disk in world.placement.in_sync]
            if all(node in world.running() and not node.store.unsynced for node in copies):
                world.ledger.on_all_saved()

    def use(self, _):
        """At any node that thinks that it leads."""
        random, world = self.random, self.world
        for node in [node for node in world.running() if node.leader]:
            if node.store.copy and random.random() < 0.4:
                random.choice([node.settle, node.move])(random.choice(list(node.store.copy)))
            else:
                size_bytes = MAX_LAG_BYTES if random.random() < 0.05 else 1
                world.publish(node, world.is_quorum or random.random() < 0.6, size_bytes)

    def mend(self, _):
        node = self.random.choice(self.world.nodes)
        node.is_paused = False
        if not node.is_up:
            node.start()
        elif node.disk not in self.world.etcd.now.live:
            node.take_lease(node.me.is_draining)
        for other in self.world.running():
            is_unlinked = node.is_up and other is not node and other.disk not in node.links
            if is_unlinked and self.random.random() < 0.7:
                self.world.link(node, other)

    # Faults

    def crash(self, node):
        node.crash()
        if self.random.random() < 0.5:
            self.world.etcd.expire(node.disk)

    def wipe(self, node):
        self.world.wipe(node)

    def restore(self, node):
        node.restore()

    def promote(self, node):
        node.promote()

    def put_back(self, node):
        if node.store.earlier:
            node.put_back(self.random.choice(node.store.earlier))

    def restore_etcd(self, _):
        """Most often to a late revision, which only some nodes can tell."""
        snapshots = [each for each in self.world.etcd.history if each.placement]
        if snapshots:
            self.world.lose_etcd(self.random.choice(snapshots[-self.random.choice([5, 15, 999]) :]))

    def empty_etcd(self, _):
        self.world.lose_etcd()

    def ail(self, node):
        node.store.state = self.random.choice([SLOW, HUNG])

    def heal(self, node):
        node.store.state = WELL

    def pause(self, node):
        node.is_paused = True

    def expire(self, _):
        self.world.etcd.expire(self.random.choice(list(self.world.every_node)))

    def depose(self, node):
        """The leader's lease ends, and one node learns of it at once."""
        self.world.etcd.expire((self.world.placement or node.placement).leader)
        self.world.catch_up(node)

    def suspect(self, node):
        others = [
            each for each in self.world.nodes if each is not node and each.disk in node.view.live
        ]
        node.suspect(self.random.choice([None, *others]))

    def snap(self, node):
        if node.links:
            self.random.choice(list(node.links.values())).snap(self.random)

    def time_out(self, _):
        if self.world.etcd.requests:
            self.world.etcd.requests.pop()

    def wait(self, node):
        for _ in range(self.random.randint(1, STALL_TICKS + 2)):
            node.tick()

    def drain(self, node):
        node.take_lease(not node.me.is_draining)

    def change_policy(self, _):
        if not self.world.is_quorum:
            self.world.rule = self.random.choice(_POLICIES)

    # The end

    def _calm(self):
        """Every node runs and reaches every other. Disks stay as they are."""
        world = self.world
        for _ in range(2):  # the first time may only get as far as a rebuild
            for disk in world.every_node:
                world.etcd.expire(disk)
            for node in world.nodes:
                node.is_paused, node.gone = False, None
                node.take_lease() if node.is_up else node.start()
            world.link_all()
            world.run()
        world.run(2)
        if any(node.promote() for node in world.running() if not self._leaders()):
            world.run(2)

    def _leaders(self):
        return [node for node in self.world.nodes if node.leader]

    def _confirms(self):
        world = self.world
        messages = [world.publish(node) for node in self._leaders()]
        world.flow()
        return not world.ledger.owed.isdisjoint(messages)

    def _check_hung_disks_are_left_out(self):
        world, rule = self.world, self.world.rule
        allowed = [node for node in world.nodes if node.name in (rule.names or [node.name])]
        working = [node for node in allowed if node.store.state != HUNG]
        is_any_hung = any(node.store.state == HUNG for node in world.nodes)
        if is_any_hung and self._leaders() and rule.copies > 1 and len(working) >= rule.min_copies:
            world.run(3 * STALL_TICKS)
            require(self._confirms(), "no convergence: it waits for a hung disk")
        for node in world.nodes:
            node.store.state = WELL

    def _check_convergence(self):
        """Return whether the queue has outlived its faults."""
        world, rule = self.world, self.world.rule
        world.run(2 * STALL_TICKS)
        if world.placement is None:  # etcd was emptied, and every disk that knew of it wiped
            return False
        in_sync, leaders = world.placement.in_sync, self._leaders()
        copies = [node for node in world.nodes if node.disk in in_sync]
        if not any(
            in_sync[n.disk] >= (n.me.sound_since if world.is_durable else n.me.incarnation)
            for n in copies
        ):
            require(not world.is_durable or not copies, "no convergence: it stays down")
            require(not leaders, "a stale copy leads")
            return False
        require(len(leaders) == 1, f"no convergence: {len(leaders)} leaders")
        require(self._confirms(), "no convergence: it confirms nothing")
        require(leaders[0].leader.is_at_rest(), "no convergence: it is never at rest")
        count = len(rule.names or world.nodes[: rule.copies])
        require(len(in_sync) == len(copies) == count, f"no convergence: {in_sync} for {rule}")
        world.ledger.check()
        self._drain(leaders[0], copies)
        return True

    def _drain(self, leader, copies):
        """A consumer takes all that the leader has."""
        world, before = self.world, {node: node.store.copy for node in self.world.nodes}
        for seq in before[leader]:
            leader.settle(seq)
        world.ledger.check_all_delivered()
        world.run()
        for node, held in before.items():
            is_equal = held == (before[leader] if node in copies else {}) and not node.store.copy
            require(is_equal, f"no convergence: the copy on {node.disk} differs")

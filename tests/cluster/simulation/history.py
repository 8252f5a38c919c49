"""One seeded history: random steps and faults, then calm, in which the cluster must converge."""

from collections import Counter
from random import Random

from cluster.simulation.ledger import Broken, require
from cluster.simulation.world import QUORUM, World, mirrored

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
_FAULTS = ["crash", "pause", "expire", "snap", "time_out", "wait", "drain", "change_policy", "wipe"]
_FAULTS += ["restore", "promote", "suspect"]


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
        weights["wipe"] /= 5
        weights["restore"] /= 3
        weights["race"] = random.choice([0, 10, 30])
        weights |= {step: random.choice([0, 2, 6]) for step in ("flow", "run_well", "depose")}
        try:
            for step in random.choices(list(weights), weights.values(), k=_STEPS):
                running = world.running()
                getattr(self, step)(random.choice(running)) if running else self.mend(None)
                world.ledger.check()
            self._calm()
            has_survived = self._check_convergence()
        except Broken as error:
            raise Broken(f"seed {self.seed}: {error}") from None
        changes = world.placement.epoch
        return Counter(
            confirms=world.ledger.confirms, leader_changes=changes, survived=has_survived
        )

    # Progress

    def receive(self, node):
        if arrivals := self.world.arrivals(node):
            node.receive(self.random.choice(arrivals))

    def sync(self, node):
        if node.store.unsynced:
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
        node.see(self.random.randrange(node.revision, len(self.world.etcd.history)))

    def answer(self, _):
        if self.world.etcd.requests:
            self.world.swap(self.random.randrange(len(self.world.etcd.requests)))

    def tick(self, node):
        node.tick()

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
            if other is not node and other.disk not in node.links and self.random.random() < 0.7:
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
        if self.world.is_durable:
            node.promote()

    def pause(self, node):
        node.is_paused = True

    def expire(self, _):
        self.world.etcd.expire(self.random.choice(list(self.world.every_node)))

    def depose(self, node):
        """The leader's lease ends, and one node learns of it at once."""
        self.world.etcd.expire(self.world.placement.leader)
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
        world = self.world
        for disk in world.every_node:
            world.etcd.expire(disk)
            if world.every_node[disk] in world.nodes:
                node = world.every_node[disk]
                node.is_paused, node.gone = False, None
                node.take_lease() if node.is_up else node.start()
        world.link_all()
        world.run()
        self.promote(world.nodes[0])
        world.run(2 * STALL_TICKS)

    def _check_convergence(self):
        """Return whether the queue has outlived its faults."""
        world, rule = self.world, self.world.rule
        in_sync, leaders = world.placement.in_sync, [node for node in world.nodes if node.leader]
        copies = [node for node in world.nodes if node.disk in in_sync]
        if not any(
            in_sync[n.disk] >= (n.sound_since if world.is_durable else n.me.incarnation)
            for n in copies
        ):
            require(
                not world.is_durable or len(copies) < len(in_sync), "no convergence: it stays down"
            )
            require(not leaders, "a stale copy leads")
            return False
        require(len(leaders) == 1, f"no convergence: {len(leaders)} leaders")
        message = world.publish(leaders[0])
        world.run()
        require(message in world.ledger.owed, "no convergence: it confirms nothing")
        require(leaders[0].leader.is_at_rest(), "no convergence: it is never at rest")
        count = len(rule.names or world.nodes[: rule.copies])
        require(len(in_sync) == len(copies) == count, f"no convergence: {in_sync} for {rule}")
        for node in world.nodes:
            expected = leaders[0].store.copy if node in copies else {}
            require(node.store.copy == expected, f"no convergence: the copy on {node.disk} differs")
        world.ledger.check_copy(leaders[0])
        return True

"""A cluster with one queue, whose every step the caller chooses."""

import itertools
from random import Random

from cluster.simulation.etcd import EMPTY, Etcd
from cluster.simulation.ledger import Ledger, require
from cluster.simulation.node import Node
from cluster.simulation.parts import Link

from amqp_server.cluster import placement
from amqp_server.cluster.recovery import cluster_state
from amqp_server.cluster.replication import replication

RULES = placement, replication, cluster_state
QUORUM = placement.copy_rule(True, {}, {})


def mirrored(mode, parameter=None):
    return placement.copy_rule(False, {}, {"ha-mode": mode, "ha-params": parameter})


class World:
    """The queue is declared on node a. `rules` stand in for the modules in `RULES`."""

    def __init__(self, rule, size=3, is_durable=True, seed=0, rules=RULES):
        self.rule, self.is_quorum, self.is_durable = rule, rule == QUORUM, is_durable
        self.placing, self.replication, state_rules = rules
        self.random, self.queue_id = Random(seed), str(seed)
        self.etcd, self.ledger = Etcd(state_rules), Ledger(self)
        self.promotions = []  # that were proposed
        self.rebuilds = 0
        self.every_node = {}  # by disk, the wiped ones too
        self.nodes = [self._new_node(name) for name in "abcde"[:size]]
        for node in self.nodes:
            node.start()
        usable = [node.me for node in self.nodes]
        wanted = ["a", *placement.wanted_disks(rule, self.queue_id, "a", [], usable)]
        in_sync = {disk: self.every_node[disk].me.incarnation for disk in wanted}
        self.etcd.declare(placement.Placement(0, 0, "a", in_sync))
        for one, other in itertools.combinations(self.nodes, 2):
            one.links[other.disk] = other.links[one.disk] = Link(one, other)
        for node in self.nodes:
            self.catch_up(node)
            while node.can_sync():
                node.store.sync_one()
            del node.store.earlier[:-1]

    def _new_node(self, name):
        disk = name if name not in self.every_node else f"{name}{len(self.every_node)}"
        self.every_node[disk] = Node(self, name, disk)
        return self.every_node[disk]

    @property
    def placement(self):
        return self.etcd.now.placement

    def running(self):
        return [node for node in self.nodes if node.is_up and not node.is_paused]

    def publish(self, node, is_persistent=True, size_bytes=1):
        message = self.ledger.new_message(node, is_persistent and self.is_durable)
        node.publish(message, size_bytes)
        return message

    def wipe(self, node):
        """Return the node that comes back under its name."""
        node.crash()
        at = self.nodes.index(node)
        self.nodes[at] = self._new_node(node.name)
        self.ledger.on_disk_harmed(node, node.store.synced, is_noticed=True)
        return self.nodes[at]

    def lose_etcd(self, snapshot=EMPTY):
        self.etcd.go_back(snapshot)
        self.ledger.on_etcd_loss()

    def rebuild(self):
        """If every member has noticed and reported. The operator forgets the wiped ones."""
        members = [node for node in self.nodes if node.store.now.backup is not EMPTY]
        has_all = members and all(node.is_frozen and not node.is_paused for node in members)
        if self.etcd.is_rebuild_wanted and has_all:
            self.rebuilds += 1
            backups = [node.store.now.backup for node in members]
            running = [node.me for node in members if node.is_up]
            self.etcd.rebuild(backups, running, [node.disk for node in self.nodes])
            for node in self.nodes:
                if node.is_frozen and not node.is_up:
                    node.start()

    def link(self, one, other):
        link = Link(one, other)
        for node, peer in (one, other), (other, one):
            if peer.disk in node.links:
                node.lose_link(peer.disk)
            node.links[peer.disk] = link
            node.review()

    def link_all(self):
        for one, other in itertools.combinations(self.running(), 2):
            if other.disk not in one.links or one.links[other.disk].is_broken:
                self.link(one, other)

    def catch_up(self, node):
        node.see()

    def swap(self, at=0):
        """Let a request reach etcd."""
        before, request = self.placement, self.etcd.requests.pop(at)
        self.etcd.swap(*request)
        if self.ledger.has_forked:
            return
        if self.placement.epoch != before.epoch:
            self.ledger.on_new_epoch(before, request[-1] in self.promotions)
        leader, in_sync = self.placement.leader, self.placement.in_sync
        if in_sync[leader] != before.in_sync.get(leader):
            self.ledger.on_restarted_leader(in_sync[leader])

    def arrivals(self, node):
        """The peers that it has something to receive from."""
        links = node.links.items()
        return [disk for disk, link in links if link.inboxes[node.disk] or link.is_broken]

    def flow(self, nodes=None):
        """Deliver and sync until nothing moves. No time passes, and etcd takes no part."""
        nodes = self.running() if nodes is None else nodes
        rounds = itertools.count()
        while busy := [node for node in nodes if node.can_sync() or self.arrivals(node)]:
            require(next(rounds) < 1000, "no convergence: the nodes never stop talking")
            for node in busy:
                for disk in self.arrivals(node):
                    node.receive(disk)
                if node.can_sync():
                    node.store.sync_one()
            self.ledger.check()

    def run(self, ticks=1, has_etcd=True):
        for _ in range(ticks):
            self.flow()
            while has_etcd and self.etcd.requests:
                self.swap()
                self.ledger.check()
            for node in self.running():
                if has_etcd and node.is_behind_etcd():
                    self.catch_up(node)
                node.tick()
            if has_etcd:
                self.rebuild()
        self.flow()

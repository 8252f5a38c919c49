"""What clients were promised, held against the copies.

Every copy in the set holds what is *owed*, at every step. A put-back directory, a promotion or an
etcd that has lost keys ends that promise, and leaves a weaker one: what is *kept* is delivered in
the end. Only a fault that destroys a message's last copy ends that.
"""

from cluster.simulation.parts import Message


class Broken(AssertionError):
    pass


def require(condition, complaint):
    if not condition:
        raise Broken(complaint)


class Ledger:
    def __init__(self, world):
        self.owed = set()  # confirmed, and not settled
        self.kept = set()  # those that are persistent
        self.confirms = self.adoptions = 0
        self.is_ordinary = True  # no disk and no etcd has lost anything, and nothing was promoted
        self.has_forked = False  # etcd has lost keys, so that the set proves nothing
        self.fresh_acks = set()  # sequence numbers whose removal is committed
        self.saved_acks = set()  # those that no power loss may undo any more
        self._world = world
        self._takers = {}  # the incarnation that each message was published to
        self._excused, self._gone, self._seqs = set(), set(), set()
        self._once_synced = []  # each disk that has lost messages, with what it had before
        self._promoted_epoch = 0

    def new_message(self, node, is_persistent):
        message = Message(len(self._takers), is_persistent)
        self._takers[message] = node.me.incarnation
        return message

    def on_numbered(self, seq):
        require(seq not in self._seqs, f"sequence number {seq} was reused")
        self._seqs.add(seq)

    def on_confirmed(self, message, epoch):
        self.confirms += 1
        if message.is_persistent and message not in self._gone:
            self.kept.add(message)
        if message not in self._excused and epoch >= self._promoted_epoch:
            self.owed.add(message)
            if self._world.is_quorum:
                nodes = self._world.every_node.items()
                disks = [(disk, node.store.synced) for disk, node in nodes] + self._once_synced
                copies = len({disk for disk, synced in disks if message in synced.copy.values()})
                require(copies >= 2, f"{message} was confirmed with {copies} copies")

    def on_settled(self, message):
        self._excuse([message])
        self._gone.add(message)
        self.kept.discard(message)

    def _excuse(self, messages):
        self._excused.update(messages)
        self.owed.difference_update(messages)

    def on_leading(self, node):
        if node.placement.in_sync[node.disk] != node.me.incarnation:
            self.on_restarted_leader(node.me.incarnation)

    def on_restarted_leader(self, incarnation):
        """Transient messages may go, if at some time since its start no complete copy was alive."""
        for snapshot in self._world.etcd.history[incarnation:]:
            placement, live = snapshot.placement, snapshot.incarnations()
            if placement and not placement.in_sync.items() & live.items():
                takers = self._takers.items()
                self._excuse(
                    [it for it, to in takers if not it.is_persistent and to != incarnation]
                )
                return

    def _sound(self, placement):
        """The in-sync nodes whose disks have lost nothing since, with their incarnations."""
        nodes = [(self._world.every_node[disk], since) for disk, since in placement.in_sync.items()]
        return [(node, since) for node, since in nodes if since >= node.sound_since]

    def on_new_epoch(self, before, is_promotion):
        """If every copy in the set had lost messages, the queue goes on with what is left."""
        if is_promotion:
            self.is_ordinary, self._promoted_epoch = False, self._world.placement.epoch
        if is_promotion or not self._sound(before):
            self._excuse(self._takers)

    # Faults

    def on_power_loss(self):
        self.fresh_acks.clear()

    def on_all_saved(self):
        self.saved_acks |= self.fresh_acks

    def on_disk_harmed(self, node, synced_before, is_noticed):
        self.is_ordinary = False
        self._once_synced.append((node.disk, synced_before))
        if not is_noticed:
            self._excuse(self._takers)
        left = set().union(*(each.safely_held() for each in self._world.nodes))
        self._gone |= self._takers.keys() - left
        self.kept &= left

    def on_etcd_loss(self):
        self.is_ordinary, self.has_forked = False, True

    # Checks

    def check(self):
        if self.has_forked:
            return
        for node, incarnation in self._sound(self._world.placement):
            disk = node.disk
            if node.is_up and node.me.incarnation == incarnation:
                self.check_copy(node)
            for stored in node.store.after_power_loss():
                lost = [it for it in self.owed.difference(stored.copy.values()) if it.is_persistent]
                require(not lost, f"{disk} is in sync, and a power loss would leave {lost} lost")

    def check_copy(self, node):
        held = set(node.store.copy.values())
        require(self.owed <= held, f"{node.disk} is in sync, and has lost {self.owed - held}")
        if self.is_ordinary and node.leader:
            back = node.store.copy.keys() & (self.fresh_acks | self.saved_acks)
            require(not back, f"{back} came back to {node.disk} after they were settled")

    def on_delivered(self, message):
        require(message in self._takers, f"{message} was invented")

    def check_all_delivered(self):
        require(not self.kept, f"{self.kept} were on a disk that survived, and never delivered")

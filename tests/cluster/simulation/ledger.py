"""What clients were promised, held against every copy that could come to lead."""

from cluster.simulation.parts import Message


class Broken(AssertionError):
    pass


def require(condition, complaint):
    if not condition:
        raise Broken(complaint)


class Ledger:
    def __init__(self, world):
        self.owed = set()  # confirmed, and not settled
        self.confirms = 0
        self.once_synced = []  # each disk that has lost messages, with what it had before
        self._world = world
        self._takers = {}  # the incarnation that each message was published to
        self._excused, self._seqs = set(), set()

    def new_message(self, node, is_persistent):
        message = Message(len(self._takers), is_persistent)
        self._takers[message] = node.me.incarnation
        return message

    def on_numbered(self, seq):
        require(seq not in self._seqs, f"sequence number {seq} was reused")
        self._seqs.add(seq)

    def on_confirmed(self, message):
        if message is not None and message not in self._excused:
            self.owed.add(message)
            self.confirms += 1
            if self._world.is_quorum:
                disks = [(disk, node.store.synced) for disk, node in self._world.every_node.items()]
                disks += self.once_synced
                copies = len({disk for disk, synced in disks if message in synced.values()})
                require(copies >= 2, f"{message} was confirmed with {copies} copies")

    def on_settled(self, message):
        self._excused.add(message)
        self.owed.discard(message)

    def on_leading(self, node):
        if node.placement.in_sync[node.disk] != node.me.incarnation:
            self.on_restarted_leader(node.me.incarnation)

    def on_restarted_leader(self, incarnation):
        """Transient messages may go, if at some time since its start no complete copy was alive."""
        for snapshot in self._world.etcd.history[incarnation:]:
            placement, live = snapshot.placement, snapshot.incarnations()
            if placement and not placement.in_sync.items() & live.items():
                for message, taker in self._takers.items():
                    if not message.is_persistent and taker != incarnation:
                        self.on_settled(message)
                return

    def _sound(self, placement):
        """The in-sync nodes whose disks have lost nothing since, with their incarnations."""
        nodes = [(self._world.every_node[disk], since) for disk, since in placement.in_sync.items()]
        return [(node, since) for node, since in nodes if since >= node.sound_since]

    def on_new_placement(self, before):
        """If every copy in the set had lost messages, the queue goes on with what is left."""
        if not self._sound(before):
            for message in self._takers:
                self.on_settled(message)

    def check(self):
        for node, incarnation in self._sound(self._world.placement):
            disk = node.disk
            if node.is_up and node.me.incarnation == incarnation:
                self.check_copy(node)
            for copy in node.store.after_power_loss():
                lost = [each for each in self.owed.difference(copy.values()) if each.is_persistent]
                require(not lost, f"{disk} is in sync, and a power loss would leave {lost} lost")

    def check_copy(self, node):
        held = set(node.store.copy.values())
        require(self.owed <= held, f"{node.disk} is in sync, and has lost {self.owed - held}")
        require(held <= self._takers.keys(), f"{node.disk} has invented a message")

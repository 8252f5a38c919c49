"""Tell the cluster of which queues this node holds messages that their leaders have never seen.

The *notice* `offers/DISK` in etcd lists those queues' ids. It has no lease, so that it still stands
when the node has stopped and an operator is about to forget it.
"""

from contextlib import suppress

import msgpack
import trio

from amqp_server.cluster.etcd.client import Etcd, EtcdError
from amqp_server.cluster.etcd.view import RETRY_S, EtcdView
from amqp_server.cluster.membership.members import Membership


class OfferNotices:
    def __init__(self, etcd: Etcd, view: EtcdView, members: Membership) -> None:
        self._etcd = etcd
        self._members = members
        self._notices = view.folder("offers")

    def queues_of(self, disk: str) -> set[str]:
        entry = self._notices.get(disk)
        return set() if entry is None else set(msgpack.unpackb(entry.value))

    def holders_of(self, queue_id: str) -> list[str]:
        """The disks that have such messages of that queue."""
        return [disk for disk, entry in self._notices.items() if queue_id.encode() in entry.value]

    async def run(self, queue_ids: set[str]) -> None:
        """Keep this node's notice equal to that set, which its owner changes."""
        etcd, disk = self._etcd, self._members.me.disk
        while True:
            await trio.sleep(RETRY_S)
            if queue_ids != self.queues_of(disk):
                key, notice = f"offers/{disk}", msgpack.packb(sorted(queue_ids))
                write = etcd.put(key, notice) if queue_ids else etcd.delete(key)
                with suppress(EtcdError):
                    await etcd.transact([self._members.is_me()], write)

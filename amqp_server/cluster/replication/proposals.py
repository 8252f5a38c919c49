"""Read placements from etcd, and change them by compare-and-swap, many in one request.

Nobody is told how a proposal fared. Whoever made it sees a later revision, or makes it again.
"""

from contextlib import suppress
from itertools import islice

import msgpack
import trio

from amqp_server.cluster.etcd.client import PER_REQUEST, Etcd, EtcdError, Json
from amqp_server.cluster.etcd.cluster_state import placement_in
from amqp_server.cluster.etcd.view import RETRY_S, EtcdView
from amqp_server.cluster.membership.members import Membership
from amqp_server.cluster.placement import Placement


class Proposals:
    def __init__(self, etcd: Etcd, view: EtcdView, members: Membership) -> None:
        self._etcd = etcd
        self._members = members
        self._placements = view.folder("placements")
        self._waiting: dict[str, Placement] = {}
        self._is_wanted = trio.Event()

    def placement_of(self, queue_id: str) -> Placement | None:
        entry = self._placements.get(queue_id)
        return None if entry is None else placement_in(entry)

    def propose(self, queue_id: str, placement: Placement) -> None:
        """`placement` carries the revision that it is to replace."""
        self._waiting[queue_id] = placement
        self._is_wanted.set()

    def _swap(self, queue_id: str, placement: Placement) -> Json:
        etcd, key = self._etcd, f"placements/{queue_id}"
        put = etcd.put(key, msgpack.packb(placement[1:]))
        return etcd.only_if([etcd.is_at(key, placement.revision)], put)

    async def run(self) -> None:
        while True:
            await self._is_wanted.wait()
            self._is_wanted = trio.Event()
            while self._waiting:
                ids = list(islice(self._waiting, PER_REQUEST))
                swaps = [self._swap(id, self._waiting.pop(id)) for id in ids]
                with suppress(EtcdError):
                    await self._etcd.transact([self._members.is_me()], *swaps)
                    continue
                await trio.sleep(RETRY_S)

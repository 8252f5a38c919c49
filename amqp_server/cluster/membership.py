"""This node's lease, and who else has one."""

import logging
from collections.abc import Callable
from contextlib import suppress

import msgpack
import trio

from amqp_server.cluster.etcd import Entry, Etcd, EtcdError, Json
from amqp_server.cluster.placement import Member
from amqp_server.cluster.view import RETRY_S, View
from amqp_server.server.settings import StartupError

log = logging.getLogger(__name__)

LEASE_S = 3
_RENEW_S = 0.5
_RENEW_TIMEOUT_S = 1.5


def _members(folder: dict[str, Entry]) -> dict[str, Member]:
    return {disk: Member(*msgpack.unpackb(entry.value)) for disk, entry in folder.items()}


class Membership:
    def __init__(self, etcd: Etcd, view: View, me: Member, now_ms: Callable[[], int]) -> None:
        self.me = me
        self.known: dict[str, Member] = {}
        self.live: dict[str, Member] = {}
        self.incarnations: dict[str, int] = {}  # of the live ones
        self.lease = 0
        self.leased_until_ms = 0  # by our clock; etcd lets it expire no sooner
        self.trouble: str | None = None  # why etcd can't be used just now
        self.on_renewal: Callable[[], None] = lambda: None
        self._names: dict[str, str] = {}
        self._etcd = etcd
        self._view = view
        self._now_ms = now_ms

    def refresh(self) -> None:
        self.known = _members(self._view.folder("members"))
        self.live = _members(self._view.folder("live"))
        self.incarnations = {disk: member.incarnation for disk, member in self.live.items()}
        entries = self._view.folder("members")
        by_age = sorted(entries, key=lambda disk: (disk in self.live, entries[disk].revision))
        latest = {self.known[disk].name: disk for disk in by_age}
        self._names = {  # a node that was wiped has left a disk behind under its name
            disk: member.name if latest[member.name] == disk else f"{member.name}~{disk[:6]}"
            for disk, member in self.known.items()
        }

    def name_of(self, disk: str) -> str:
        return self._names.get(disk) or f"(forgotten {disk})"

    def running(self) -> dict[str, bool]:
        """Whether each node has its lease, by name."""
        return {
            self.name_of(disk): disk in self.live or disk == self.me.disk for disk in self.known
        }

    def has_lease(self) -> bool:
        return self._now_ms() < self.leased_until_ms

    def is_me(self) -> Json:
        """A condition that keeps the late request of an earlier incarnation from taking effect."""
        return self._etcd.is_at(f"members/{self.me.disk}", self.me.incarnation)

    def recall(self, is_behind: bool) -> None:
        """Before it registers. With `is_behind`, the copies of all earlier runs are in doubt."""
        entry = self._view.folder("members").get(self.me.disk)
        if entry is not None:
            before = Member(*msgpack.unpackb(entry.value)).sound_since
            self.me = self.me._replace(sound_since=entry.revision + 1 if is_behind else before)
        if is_behind:
            log.warning(
                "this data directory was repaired, restored or put back, and may lack messages; "
                "its copies of mirrored queues will catch up before they lead"
            )

    async def register(self) -> None:
        """Begin a new incarnation. Raises `EtcdError`."""
        record = self._etcd.put(f"members/{self.me.disk}", msgpack.packb(self.me))
        _, incarnation = await self._etcd.transact([], record)
        self.me = self.me._replace(incarnation=incarnation)
        await self._take_lease()

    async def _take_lease(self) -> None:
        asked_ms = self._now_ms()
        lease = await self._etcd.grant_lease(LEASE_S)
        revision = await self._announce(lease)
        with trio.move_on_after(LEASE_S):  # changes were made without waiting for us
            await self._view.reach(revision)
            self.lease = lease
            self._renewed(asked_ms)
            return
        raise EtcdError("etcd's watch has fallen behind")

    async def _announce(self, lease: int) -> int:
        record = self._etcd.put(f"live/{self.me.disk}", msgpack.packb(self.me), lease)
        is_me, revision = await self._etcd.transact([self.is_me()], record)
        if not is_me:
            raise StartupError("the cluster has forgotten this node, or a copy of it has started")
        return revision

    async def set_draining(self, is_draining: bool) -> None:
        self.me = self.me._replace(is_draining=is_draining)
        await self._view.reach(await self._announce(self.lease))

    def _renewed(self, asked_ms: int) -> None:
        if self.trouble is not None:
            log.warning("etcd can be used again")
        self.trouble = None
        self.leased_until_ms = asked_ms + LEASE_S * 1000
        self.on_renewal()

    async def run(self) -> None:
        while True:
            await trio.sleep(_RENEW_S if self.trouble is None else RETRY_S)
            try:
                await self._renew()
            except EtcdError as error:
                if self.trouble is None:
                    log.warning("changes to definitions and leaders must wait: %s", error)
                self.trouble = str(error)
                self._view.restart()

    async def _renew(self) -> None:
        asked_ms, mine = self._now_ms(), self.live.get(self.me.disk)
        is_renewed = await self._etcd.renew_lease(self.lease, _RENEW_TIMEOUT_S)
        if is_renewed and mine is not None and mine.incarnation == self.me.incarnation:
            self._renewed(asked_ms)
        else:
            log.warning("this node's lease has expired; taking a new one")
            await self._take_lease()

    async def resign(self) -> None:
        with suppress(EtcdError):
            await self._etcd.call("lease/revoke", {"ID": self.lease}, 1)

"""This node's lease, and who else has one.

An *incarnation* names one run of a node. It is the revision at which the node wrote its record in
`members/`, unless the record itself gives it, as it does after a rebuild.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgpack
import trio

from amqp_server.cluster.etcd.client import Entry, Etcd, EtcdError, Json
from amqp_server.cluster.etcd.view import RETRY_S, EtcdView
from amqp_server.cluster.placement import Member
from amqp_server.server.settings import StartupError
from amqp_server.wire.errors import not_found, precondition_failed

log = logging.getLogger(__name__)

_RENEW_S = 0.5
_RENEW_TIMEOUT_S = 1.25
_WATCH_S = 5


def member_of(entry: Entry) -> Member:
    member = Member(*msgpack.unpackb(entry.value))
    return member._replace(incarnation=member.incarnation or entry.revision)


def members_in(folder: dict[str, Entry]) -> dict[str, Member]:
    return {disk: member_of(entry) for disk, entry in folder.items()}


def display_names(known: dict[str, Member], running: set[str]) -> dict[str, str]:
    """By disk. A node that was wiped has left a disk behind under its name, which gets a mark."""
    by_age = sorted(known, key=lambda disk: (disk in running, known[disk].incarnation))
    latest = {known[disk].name: disk for disk in by_age}
    return {
        disk: member.name if latest[member.name] == disk else _marked(member)
        for disk, member in known.items()
    }


def _marked(member: Member) -> str:
    return f"{member.name}~{member.disk[:6]}"


def stopped_disk(name: str, known: dict[str, Member], running: set[str]) -> str:
    """The disk of the node listed under this name. Raises `ChannelError` unless it is stopped."""
    names = display_names(known, running)
    disk = next((d for d, member in known.items() if name in (names[d], _marked(member))), None)
    if disk is None:
        raise not_found(f"no node '{name}'")
    if disk not in running:
        return disk
    earlier = sorted(names[d] for d in known.keys() - running if known[d].name == name)
    advice = f"; to forget an earlier node of that name, call it {' or '.join(earlier)}"
    raise precondition_failed(f"node '{name}' is running{advice if earlier else ''}")


class Membership:
    def __init__(self, etcd: Etcd, view: EtcdView, me: Member, now_ms: Callable[[], int]) -> None:
        self.me = me
        self.known: dict[str, Member] = {}
        self.live: dict[str, Member] = {}
        self.incarnations: dict[str, int] = {}  # of the live ones
        self.longest_lease_s = me.lease_s  # how long it can take to notice that a node is gone
        self.lease = 0
        self.leased_until_ms = 0  # by our clock; etcd lets it expire no sooner
        self.loss: str | None = None  # set while etcd has lost keys; there is no lease meanwhile
        self.roll: dict[str, bool] = {}  # whether each node has come to a rebuild, by name
        self.is_leaving = False  # it is removing itself from the cluster
        self.on_renewal: Callable[[], None] = lambda: None
        self._wanted_lease_s = me.lease_s
        self._failure: str | None = None
        self._has_expired = False
        self._names: dict[str, str] = {}
        self._etcd = etcd
        self._view = view
        self._now_ms = now_ms

    @property
    def trouble(self) -> str | None:
        """Why etcd can't be used just now."""
        return self.loss or self._failure or self._etcd.refusal or self._view.trouble

    def refresh(self) -> None:
        self.known = members_in(self._view.folder("members"))
        self.live = members_in(self._view.folder("live"))
        self.incarnations = {disk: member.incarnation for disk, member in self.live.items()}
        self.longest_lease_s = max(member.lease_s for member in [self.me, *self.live.values()])
        self._names = display_names(self.known, set(self.live))

    def name_of(self, disk: str) -> str:
        return self._names.get(disk) or f"(forgotten {disk})"

    def running(self) -> dict[str, bool]:
        """Whether each node has its lease, by name."""
        if not self.known:  # this node's start waits for a rebuild
            return self.roll
        return {
            self.name_of(disk): disk in self.live or disk == self.me.disk for disk in self.known
        }

    def has_lease(self) -> bool:
        return self._now_ms() < self.leased_until_ms

    def _own_record(self) -> Entry | None:
        entry = self._view.folder("members").get(self.me.disk)
        return entry if entry and member_of(entry).incarnation == self.me.incarnation else None

    def is_me(self) -> Json:
        """A condition that keeps the late request of an earlier incarnation from taking effect."""
        record = self._own_record()
        revision = self.me.incarnation if record is None else record.revision
        return self._etcd.is_at(f"members/{self.me.disk}", revision)

    def removal(self, disk: str) -> list[Json]:
        """The operations that remove a node for good."""
        etcd = self._etcd
        deletions = [etcd.delete(f"{name}/{disk}") for name in ("members", "stamps", "offers")]
        return [*deletions, etcd.put(f"forgotten/{disk}", b"")]

    def recall(self, is_behind: bool) -> None:
        """Before it registers. With `is_behind`, the copies of all earlier runs are in doubt."""
        entry = self._view.folder("members").get(self.me.disk)
        if entry is not None:
            before = member_of(entry).sound_since
            self.me = self.me._replace(sound_since=entry.revision + 1 if is_behind else before)
        if is_behind:
            log.warning(
                "this data directory was repaired, restored or put back, and may lack messages; "
                "its copies of mirrored queues will catch up before they lead"
            )

    async def register(self) -> None:
        """Begin a new incarnation. Raises `EtcdError`."""
        record = msgpack.packb(self.me._replace(incarnation=0))
        put = self._etcd.put(f"members/{self.me.disk}", record)
        _, incarnation = await self._etcd.transact([], put)
        self.me = self.me._replace(incarnation=incarnation)
        await self._take_lease()

    async def _take_lease(self) -> None:
        asked_ms = self._now_ms()
        lease, lease_s = await self._etcd.grant_lease(self._wanted_lease_s)
        self.me = self.me._replace(lease_s=lease_s)
        await self._announce(lease)  # changes were made without waiting for us, and it sees those
        self.lease, self._has_expired = lease, False
        self._renewed(asked_ms)

    async def _announce(self, lease: int) -> None:
        record = self._etcd.put(f"live/{self.me.disk}", msgpack.packb(self.me), lease)
        is_me, revision = await self._etcd.transact([self.is_me()], record)
        if not is_me:
            raise self._etcd.abandon_endpoint("it doesn't know this run of this node")
        with trio.move_on_after(_WATCH_S):
            await self._view.reach(revision)
            return
        raise self._etcd.abandon_endpoint("the watch has fallen behind")

    async def set_draining(self, is_draining: bool) -> None:
        self.me = self.me._replace(is_draining=is_draining)
        await self._announce(self.lease)

    def _renewed(self, asked_ms: int) -> None:
        if self._failure is not None:
            log.warning("etcd can be used again")
        self._failure = None
        self.leased_until_ms = max(self.leased_until_ms, asked_ms + self.me.lease_s * 1000)
        self.on_renewal()

    async def run(self) -> None:
        """Renewals overlap, so that one which meets a silent member of etcd costs no lease."""
        async with trio.open_nursery() as nursery:
            while True:
                await trio.sleep(RETRY_S if self._has_expired else _RENEW_S)
                if self.loss is not None or self.is_leaving:
                    continue
                if self._own_record() is None:
                    raise StartupError(
                        "the cluster has forgotten this node, or a copy of it has started"
                    )
                if self._has_expired:
                    await self._attempt(self._take_lease)
                else:
                    nursery.start_soon(self._attempt, self._renew)

    async def _attempt(self, step: Callable[[], Awaitable[None]]) -> None:
        leased_until_ms = self.leased_until_ms
        try:
            await step()
        except EtcdError as error:
            if self.leased_until_ms == leased_until_ms:  # or else a later one has got through
                if self._failure is None:
                    log.warning("changes to definitions and leaders must wait: %s", error)
                self._failure = str(error)

    async def _renew(self) -> None:
        asked_ms, lease = self._now_ms(), self.lease
        is_renewed = await self._etcd.renew_lease(lease, _RENEW_TIMEOUT_S)
        if lease != self.lease or self._has_expired or self.loss is not None:
            return
        announced = self._view.folder("live").get(self.me.disk)
        if not is_renewed or announced is None or announced.lease != lease:
            log.warning("this node's lease has ended; taking a new one")
            self._has_expired = True
            return
        self._renewed(asked_ms)
        if member_of(announced) != self.me:  # the state of its disk has changed
            await self._announce(lease)

    async def resign(self) -> None:
        with suppress(EtcdError):
            await self._etcd.call("lease/revoke", {"ID": self.lease}, 1)

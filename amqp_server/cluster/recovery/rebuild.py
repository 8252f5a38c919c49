"""Notice an etcd that is empty or has gone back, and write its keys again from the directories.

    rebuild/wanted       put by the first node that notices; every other then takes part too
    rebuild/from/DISK    leased: a node's `_Report`
    rebuild/new/NAME     leased: a node with an empty directory waits to join
    reports/LEASE/I      leased: the parts of its state
    rebuild/writer       leased: held by the node that writes, once every member has reported

Until then a node believes nothing in etcd, and so behaves as if it couldn't be reached. The last
write deletes `rebuild/`, so one that is interrupted leaves nothing that passes for whole.
"""

from __future__ import annotations

import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack
import trio

from amqp_server.cluster.etcd.backup import FOLDERS
from amqp_server.cluster.etcd.client import PER_REQUEST, QUICK_S, Entry, EtcdError, Json, in_parts
from amqp_server.cluster.etcd.cluster_state import (
    ClusterState,
    is_continued_by,
    mark_outdated,
    merge,
    outdated_key,
)
from amqp_server.cluster.etcd.definition_log import new_token, read_definitions, writes_for
from amqp_server.cluster.etcd.view import BASE_KEY, REBUILD_KEY, RETRY_S, Folders
from amqp_server.cluster.membership.members import display_names, members_in, stopped_disk
from amqp_server.cluster.placement import Member
from amqp_server.server.settings import StartupError

if TYPE_CHECKING:
    from amqp_server.cluster.cluster import Cluster

log = logging.getLogger(__name__)

ANOTHER_CLUSTER = (
    "this data directory belongs to another cluster than the one in that etcd; check --etcd and "
    "--cluster-name. If a node with an empty directory has founded a new cluster in an emptied "
    "etcd, stop that node, empty etcd and that node's directory, and start it last. That erases "
    "all that the new cluster has confirmed, so first take out any messages that clients gave it"
)
FORGOTTEN = (
    "the cluster has forgotten this node; start it on an empty data directory. Or, to get at the "
    "messages in this one, run `amqp-server data rejoin` on it and start it again"
)
_LOST = "etcd has lost keys that the nodes had seen"
_OUTDATED_KEY: list[object] = ["outdated"]  # the last such mark that this node has acted on
_LEASE_S = 10
_NEW_NODE_S = 3
_REVISION_MARGIN = 100_000  # for those that only a node which has been forgotten had seen
_REWRITTEN = ("members", "live", "stamps", "applied", "locks", "definitions", "placements")


class _Report(NamedTuple):
    lease: int
    parts: int
    revision: int  # the highest that it has seen
    running: bytes | None  # its record, if it has begun an incarnation and goes on with that
    members: dict[str, list[Any]]
    forgotten: list[str]


class Rebuild:
    def __init__(self, cluster: Cluster) -> None:
        self.on_wait: Callable[[ClusterState], None] = lambda state: None
        self._cluster = cluster
        self._etcd = cluster.etcd
        self._known: dict[str, Member] = {}  # the members and the new nodes, by disk
        self._missing: set[str] = set()

    def is_under_way(self) -> bool:
        return self._cluster.members.loss is not None

    async def vet(self, folders: Folders) -> bool:
        """Whether etcd can be believed. If not, return when it should be read again."""
        cluster, state = self._cluster, self._cluster.backup.read()
        found = folders.get("id", {}).get("")
        may_be_ours = state.number > 0 if found is None else found.value.decode() == cluster.id
        if cluster.id and not may_be_ours:
            if not cluster.members.me.incarnation:
                raise StartupError(ANOTHER_CLUSTER)
            self._known = {}  # no node can be forgotten in that etcd
            self._say(ANOTHER_CLUSTER)  # a running node serves on, as if it couldn't reach etcd
            await trio.sleep(4 * RETRY_S)
            return False
        if cluster.disk in folders.get("forgotten", {}):
            raise StartupError(FORGOTTEN)
        is_wanted = "wanted" in folders.get("rebuild", {})
        if not is_wanted and is_continued_by(state, self._state_in(folders)):
            if self.is_under_way():
                log.warning("etcd's keys have been rebuilt")
            cluster.members.loss = None
            return True
        if cluster.members.loss in (None, f"{_LOST}; {ANOTHER_CLUSTER}"):
            self._say("nothing is deleted, and changes wait until the keys are rebuilt")
            self.on_wait(state)
        base = folders.get("base", {}).get("")
        await self._take_part(state, self._etcd.is_at(BASE_KEY, base.revision if base else 0))
        return False

    def heed_outdated_mark(self) -> None:
        """Call this in the turn in which the definitions change, before any role is reviewed."""
        cluster, store = self._cluster, self._cluster.broker.store
        mark = cluster.log.values.get(outdated_key(cluster.disk))
        if mark is not None and mark != store.definition(_OUTDATED_KEY):
            log.warning(
                "this node lacked some definitions when etcd's keys were rebuilt, so messages that "
                "it has settled come again if another node still holds them"
            )
            cluster.roles.forget_seen()
            store.define(_OUTDATED_KEY, mark)

    def _state_in(self, folders: Folders) -> ClusterState:
        definitions = read_definitions(self._etcd, folders.get("definitions", {}))
        keys = {f"{name}/{k}": it for name in FOLDERS for k, it in folders.get(name, {}).items()}
        return ClusterState(0, definitions, {}, True, keys)

    def _say(self, progress: str) -> None:
        members = self._cluster.members
        if members.loss != f"{_LOST}; {progress}":
            members.loss = f"{_LOST}; {progress}"
            log.warning("%s", members.loss)

    # Reporting, and waiting for the others

    async def _take_part(self, state: ClusterState, is_not_rebuilt: Json) -> None:
        if not self._cluster.id:  # it is a new node, which has nothing to report
            lease, _ = await self._etcd.grant_lease(_NEW_NODE_S)
            key = f"rebuild/new/{self._cluster.options.name}"
            await self._etcd.transact_untrusted([is_not_rebuilt], self._etcd.put(key, b"", lease))
            await self._gather()
            await trio.sleep(2 * RETRY_S)
            return
        lease, _ = await self._etcd.grant_lease(_LEASE_S)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_alive, lease)
            try:
                await self._report(state, lease, is_not_rebuilt)
                while (reports := await self._gather()).get(self._cluster.disk):
                    if not self._missing and await self._write(reports, lease):
                        break  # its lease must end, or a restore could bring back its writer's key
                    await trio.sleep(RETRY_S)
            except EtcdError as error:
                log.warning("the rebuild of etcd's keys starts again: %s", error)
                await trio.sleep(4 * RETRY_S)
            nursery.cancel_scope.cancel()

    async def _keep_alive(self, lease: int) -> None:
        while True:
            await trio.sleep(1)
            with suppress(EtcdError):
                await self._etcd.renew_lease(lease, QUICK_S)

    async def _report(self, state: ClusterState, lease: int, is_not_rebuilt: Json) -> None:
        cluster, etcd, me = self._cluster, self._etcd, self._cluster.members.me
        name_it = etcd.only_if([etcd.is_at("id/", 0)], etcd.put("id/", cluster.id.encode()))
        await etcd.transact_untrusted([is_not_rebuilt], name_it, etcd.put(REBUILD_KEY, b""))
        parts = in_parts(zlib.compress(msgpack.packb(state), 1))
        for at, part in enumerate(parts):
            await etcd.transact_untrusted([], etcd.put(f"reports/{lease}/{at}", part, lease))
        revisions = [cluster.view.revision, *(entry.revision for entry in state.keys.values())]
        members = members_in(state.folder("members"))
        members[me.disk] = me if me.incarnation else members.get(me.disk, me)
        report = _Report(
            lease,
            len(parts),
            max(*revisions, me.incarnation),
            msgpack.packb(me) if me.incarnation else None,
            {disk: list(member) for disk, member in members.items()},
            list(state.folder("forgotten")),
        )
        put = etcd.put(f"rebuild/from/{me.disk}", msgpack.packb(report), lease)
        await etcd.transact_untrusted([is_not_rebuilt], put)

    async def _folder(self, name: str) -> dict[str, Entry]:
        entries, _ = await self._etcd.read(f"{name}/")
        return {key.removeprefix(f"{name}/"): entry for key, entry in entries.items()}

    async def _gather(self) -> dict[str, _Report]:
        """Those that have come, by disk. There are none once the rebuild is over."""
        posted = await self._folder("rebuild/from")
        reports = {disk: _Report(*msgpack.unpackb(it.value)) for disk, it in posted.items()}
        members, _ = await self._members(reports)
        # A new node is no member yet, but it takes the name from one that it replaces.
        new = {f"/{n}": Member(f"/{n}", n, 0, "", 0) for n in await self._folder("rebuild/new")}
        self._known, self._missing = members | new, members.keys() - reports.keys()
        shown = display_names(self._known, self._known.keys() - self._missing)
        self._cluster.members.roll = {shown[disk]: disk not in self._missing for disk in shown}
        if self._missing and reports:
            names = ", ".join(sorted(shown[disk] for disk in self._missing))
            self._say(
                f"waiting for {names} to start, so as to rebuild them. If a node is gone for good, "
                "run `amqp-server cluster forget NODE`"
            )
        return reports

    async def _members(self, reports: dict[str, _Report]) -> tuple[dict[str, Member], set[str]]:
        """Those that any node or etcd knows of and has not forgotten, and the forgotten ones."""
        members = members_in(await self._folder("members"))
        forgotten = set(await self._folder("forgotten"))
        for report in reports.values():
            forgotten.update(report.forgotten)
            for member in [Member(*fields) for fields in report.members.values()]:
                if member.incarnation > members.setdefault(member.disk, member).incarnation:
                    members[member.disk] = member
        for disk, report in reports.items():
            if report.running is not None:
                members[disk] = Member(*msgpack.unpackb(report.running))
        return {disk: each for disk, each in members.items() if disk not in forgotten}, forgotten

    def disk_to_forget(self, name: str) -> str:
        """Raises `ChannelError` unless the rebuild waits for the node of that name."""
        return stopped_disk(name, self._known, self._known.keys() - self._missing)

    async def forget(self, name: str) -> None:
        """No queue is deleted, since it can't be known yet who has copies. Raises `EtcdError`."""
        removal = self._cluster.members.removal(self.disk_to_forget(name))
        await self._etcd.transact_untrusted([], *removal)

    # Writing

    async def _write(self, reports: dict[str, _Report], lease: int) -> bool:
        """Return False if another node is the writer."""
        etcd, writer = self._etcd, "rebuild/writer"
        is_reported = etcd.is_at(f"rebuild/from/{self._cluster.disk}", 0)
        has_won, revision = await etcd.transact_untrusted(
            [etcd.is_at(writer, 0), is_reported | {"result": "GREATER"}],
            etcd.put(writer, b"", lease),
        )
        if not has_won:
            return False
        members, forgotten = await self._members(reports)
        reports = {disk: report for disk, report in reports.items() if disk not in forgotten}
        states = {disk: await self._state_of(report) for disk, report in reports.items()}
        definitions, placements = merge(list(states.values()))
        if all(state.definitions != definitions for state in states.values()):
            log.warning(
                "the nodes have gone on in different histories, which are now merged; of two "
                "queues or exchanges of one name, the one that keeps messages more safely stands"
            )
        definitions, placements = mark_outdated(states, definitions, placements, new_token())
        number = max(state.number for state in states.values()) + 1
        small = [
            *(etcd.put(f"forgotten/{disk}", b"") for disk in forgotten),
            *(etcd.put(f"members/{disk}", msgpack.packb(it)) for disk, it in members.items()),
            *(etcd.put(f"placements/{id}", msgpack.packb(it[1:])) for id, it in placements.items()),
            # A running node counts as live until it has a lease again, so that nothing fails over.
            *(etcd.put(f"live/{d}", r.running, r.lease) for d, r in reports.items() if r.running),
        ]
        large = writes_for(number, new_token(), True, dict(definitions))
        highest = max(report.revision for report in reports.values()) + _REVISION_MARGIN
        base = max(0, highest - (revision - etcd.base))
        digest = self._cluster.options.secret_digest(self._cluster.id)
        set_secret = etcd.only_if([etcd.is_at("secret/", 0)], etcd.put("secret/", digest))
        clear_away = [etcd.delete_folder("rebuild"), etcd.delete_folder("reports")]
        requests = [
            [etcd.delete_folder(name) for name in _REWRITTEN],
            *([etcd.put(key, value)] for key, value in large.items()),
            *(small[at : at + PER_REQUEST] for at in range(0, len(small), PER_REQUEST)),
            [etcd.put(BASE_KEY, b"%d" % base), set_secret, *clear_away],
        ]
        for operations in requests:
            if not (await etcd.transact_untrusted([etcd.is_at(writer, revision)], *operations))[0]:
                raise EtcdError("another node has taken over")
        return True

    async def _state_of(self, report: _Report) -> ClusterState:
        parts = await self._folder(f"reports/{report.lease}")
        if len(parts) != report.parts:
            raise EtcdError("a node has stopped meanwhile")
        packed = b"".join(parts[str(at)].value for at in range(report.parts))
        return ClusterState.unpack(zlib.decompress(packed))

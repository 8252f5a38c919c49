"""What a starting node checks before it joins. Each refusal is a `StartupError`."""

import logging
import secrets
import sys
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any

import msgpack
import trio

from amqp_server.cluster.definitions.standalone_import import StandaloneImport
from amqp_server.cluster.etcd.client import Etcd, EtcdError
from amqp_server.cluster.etcd.definition_log import read_definitions
from amqp_server.cluster.etcd.view import RETRY_S, EtcdView
from amqp_server.cluster.membership import failure_detector
from amqp_server.cluster.membership.members import member_of
from amqp_server.cluster.options import ClusterOptions
from amqp_server.cluster.recovery.rebuild import ANOTHER_CLUSTER, FORGOTTEN
from amqp_server.persistence import recovery, snapshot
from amqp_server.persistence.disk import Disk
from amqp_server.persistence.journal_scan import JournalScan
from amqp_server.persistence.store import Store
from amqp_server.server.node import CLUSTER_KEY
from amqp_server.server.settings import StartupError
from amqp_server.wire.errors import AmqpError

if TYPE_CHECKING:
    from amqp_server.cluster.cluster import Cluster

log = logging.getLogger(__name__)

_EXPIRY_S = 1.5  # how late etcd may end a lease
# Of release 0.1.0: the length of its leases, and how many fields its members have.
_FIRST_LEASE_S = 3
_FIRST_FIELDS = 7


async def patiently(step: Callable[[], Awaitable[object]]) -> None:
    """Try it until it works, and log each cause of failure once."""
    causes = set()
    while True:
        try:
            await step()
            return
        except (EtcdError, AmqpError) as error:
            if str(error) not in causes:
                log.warning("waiting to join the cluster: %s", error)
            causes.add(str(error))
            await trio.sleep(RETRY_S)


def check_before_writing(disk: Disk, options: ClusterOptions) -> None:
    """Refuse what can be refused without writing a byte to the directory or to etcd."""
    store = _peek(disk)
    identity = None if store is None else store.definition(CLUSTER_KEY)
    if identity is None or "/" not in identity["cluster"]:  # the first release may still open it
        trio.run(_look_for_first_release, options)
    if store is not None and identity is None:  # it is a single node's
        StandaloneImport(store, "").check(trio.run(_read_definitions, options))


def _peek(disk: Disk) -> Store | None:
    """The directory's definitions, as far as needed to tell whether it is of a cluster."""
    if recovery.FORMAT_NAME not in disk.names():
        return None
    recovery.check_format(disk)
    saved = snapshot.read_snapshot(disk)
    store = recovery.load_snapshot(disk, saved, sys.maxsize)  # so nothing is paged out
    if store.definition(CLUSTER_KEY) is None:
        recovery.replay_journal(store, JournalScan(disk, saved))
    store.pager.reads.close()
    return store


async def _look_for_first_release(options: ClusterOptions) -> None:
    """If etcd can't be reached, `admit` looks again."""
    async with aclosing(Etcd(options.etcd_urls, options.etcd_prefix, options.etcd_tls)) as etcd:
        with suppress(EtcdError):
            await _refuse_beside_first_release(etcd)


async def _refuse_beside_first_release(etcd: Etcd) -> None:
    """Its nodes stop at the sight of a later one's record. One that has died is outwaited."""
    await etcd.get("id/")  # a small request, so that a silent endpoint is soon left behind
    deadline_s = trio.current_time() + _FIRST_LEASE_S + _EXPIRY_S
    while True:
        live, _ = await etcd.read("live/")
        old = [it for it in live.values() if len(msgpack.unpackb(it.value)) <= _FIRST_FIELDS]
        if not old:
            return
        if trio.current_time() > deadline_s:
            names = ", ".join(sorted(member_of(entry).name for entry in old))
            raise StartupError(
                f"amqp-server 0.1.0 is running in this cluster, on {names}, and can't work with "
                "this release; stop every node before you start an upgraded one"
            )
        await trio.sleep(RETRY_S)


async def _read_definitions(options: ClusterOptions) -> dict[bytes, bytes]:
    etcd = Etcd(options.etcd_urls, options.etcd_prefix, options.etcd_tls)
    view = EtcdView(etcd)
    await patiently(view.load)
    await etcd.aclose()
    return read_definitions(etcd, view.folder("definitions"))


async def admit(cluster: "Cluster", identity: dict[str, Any]) -> None:
    """Load the view and learn the cluster's id. `identity` is what the data directory says."""
    await _refuse_beside_first_release(cluster.etcd)
    await _find_cluster(cluster, identity)
    is_taken = f"another node of this cluster is running as '{cluster.options.name}'"
    await _outwait(cluster, _is_name_taken, is_taken)
    if await _may_have_twin(cluster):
        await _outwait(cluster, _has_lease, f"{is_taken}, on a copy of this data directory")
    await _agree_on_secret(cluster)


async def _find_cluster(cluster: "Cluster", identity: dict[str, Any]) -> None:
    etcd = cluster.etcd
    if identity.get("prefix", cluster.options.etcd_prefix) != cluster.options.etcd_prefix:
        raise StartupError(ANOTHER_CLUSTER)
    while True:
        if not cluster.id and (await etcd.get("id/"))[0] is None:
            found_it = etcd.put("id/", secrets.token_hex(8).encode())
            await etcd.transact_untrusted([etcd.is_at("id/", 0)], found_it)
        await cluster.view.load()
        if "" in cluster.view.folder("id"):
            break
    cluster.id = cluster.view.folder("id")[""].value.decode()
    if identity.get("has_joined") and cluster.disk not in cluster.view.folder("members"):
        raise StartupError(FORGOTTEN)


async def _outwait(cluster: "Cluster", obstacle: Callable[["Cluster"], bool], refusal: str) -> None:
    """A node that has died is in the way until its lease runs out."""
    started_s = trio.current_time()
    while True:
        cluster.members.refresh()
        if not obstacle(cluster):
            return
        if trio.current_time() > started_s + cluster.members.longest_lease_s + _EXPIRY_S:
            raise StartupError(refusal)
        await trio.sleep(RETRY_S)
        await cluster.view.load()


def _is_name_taken(cluster: "Cluster") -> bool:
    live = cluster.members.live.values()
    return any(each.name == cluster.options.name and each.disk != cluster.disk for each in live)


def _has_lease(cluster: "Cluster") -> bool:
    return cluster.disk in cluster.members.live


async def _may_have_twin(cluster: "Cluster") -> bool:
    """Whether the run that holds this directory's lease may be alive. Mostly it has just died."""
    me, other = cluster.members.me, cluster.members.live.get(cluster.disk)
    if other is None or (other.host, other.port) == (me.host, me.port):
        return False
    return not await failure_detector.refuses_connections(other)


async def _agree_on_secret(cluster: "Cluster") -> None:
    """Links prove the secret. This only keeps a node that could have none from taking queues.

    A node that starts while no other runs sets the secret, which is how it is changed.
    """
    digest, folder = cluster.options.secret_digest(cluster.id), cluster.view.folder("secret")

    def is_in_use(cluster: "Cluster") -> bool:
        differs = "" in folder and folder[""].value != digest
        return differs and bool(cluster.members.live.keys() - {cluster.disk})

    await _outwait(cluster, is_in_use, "the running nodes have another cluster secret")
    if "" not in folder or folder[""].value != digest:
        await cluster.etcd.transact([], cluster.etcd.put("secret/", digest))

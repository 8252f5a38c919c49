"""What a starting node checks before it joins. Each refusal is a `StartupError`."""

import logging
import secrets
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import trio

from amqp_server.cluster.definitions.log import read_definitions
from amqp_server.cluster.definitions.standalone_import import StandaloneImport
from amqp_server.cluster.etcd.client import Etcd, EtcdError
from amqp_server.cluster.etcd.view import RETRY_S, EtcdView
from amqp_server.cluster.options import ClusterOptions
from amqp_server.cluster.recovery.rebuild import ANOTHER_CLUSTER, FORGOTTEN
from amqp_server.persistence import recovery, snapshot
from amqp_server.persistence.disk import Disk
from amqp_server.persistence.journal_scan import JournalScan
from amqp_server.server.node import CLUSTER_KEY
from amqp_server.server.settings import StartupError
from amqp_server.wire.errors import AmqpError

if TYPE_CHECKING:
    from amqp_server.cluster.cluster import Cluster

log = logging.getLogger(__name__)

_EXPIRY_S = 1.5  # how late etcd may end a lease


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


def refuse_clashes(disk: Disk, options: ClusterOptions) -> None:
    """Compare a single node's data with the cluster's, without writing a byte to either."""
    if recovery.FORMAT_NAME not in disk.names():
        return
    recovery.check_format(disk)
    saved = snapshot.read_snapshot(disk)
    store = recovery.load_snapshot(disk, saved, sys.maxsize)  # so nothing is paged out
    if store.definition(CLUSTER_KEY) is None:
        recovery.replay_journal(store, JournalScan(disk, saved))
    store.pager.files.close()
    if store.definition(CLUSTER_KEY) is None:
        StandaloneImport(store, "").check(trio.run(_read_definitions, options))


async def _read_definitions(options: ClusterOptions) -> dict[bytes, bytes]:
    etcd = Etcd(options.etcd_urls, options.etcd_prefix, options.etcd_tls)
    view = EtcdView(etcd)
    await patiently(view.load)
    await etcd.close()
    return read_definitions(etcd, view.folder("definitions"))


async def admit(cluster: "Cluster", identity: dict[str, Any]) -> None:
    """Load the view and learn the cluster's id. `identity` is what the data directory says."""
    await _find_cluster(cluster, identity)
    await _outwait(
        cluster,
        _is_name_taken,
        f"another node of this cluster is running as '{cluster.options.name}'",
    )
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

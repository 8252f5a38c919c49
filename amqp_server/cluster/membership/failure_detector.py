"""Tell that a node's process is gone, without waiting for its lease to end.

It is *gone* if its link has closed, its port refuses a new connection, and every other running
node is linked to this one and has lost it too. That can be wrong, so it decides only what a
compare-and-swap makes safe: which complete copy leads, and when a mirror leaves the set. The lease
is left alone, and so are all that rest on it: changes to definitions, and what counts as down.
"""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import trio

from amqp_server.cluster.etcd.client import EtcdError
from amqp_server.cluster.etcd.view import BASE_KEY
from amqp_server.cluster.links.messages import LINKS
from amqp_server.cluster.links.peers import Peer
from amqp_server.cluster.placement import Member, Suspect, evidently_gone

if TYPE_CHECKING:
    from amqp_server.cluster.cluster import Cluster

log = logging.getLogger(__name__)

_PROBE_S = 1
_PROBE_PAUSES_S = (0, 0.01, 0.05)


async def refuses_connections(member: Member) -> bool:
    """A dying process can close its links before its port, which then resets what it let in."""
    with trio.move_on_after(_PROBE_S):
        for pause_s in _PROBE_PAUSES_S:
            await trio.sleep(pause_s)
            try:
                async with await trio.open_tcp_stream(member.host, member.port) as stream:
                    if await stream.receive_some():
                        return False
            except trio.BrokenResourceError:
                pass
            except OSError as error:
                causes = error.__cause__
                if isinstance(causes, ExceptionGroup) and causes.subgroup(ConnectionRefusedError):
                    return True
    return False


class FailureDetector:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._lost: dict[str, Suspect] = {}  # being probed
        self._refusing: dict[str, Suspect] = {}
        self._links: dict[str, list[str]] = {}  # of each linked node, as it last said

    def on_linked(self, peer: Peer) -> None:
        self._lost.pop(peer.disk, None)
        self._refusing.pop(peer.disk, None)
        self._tell_all()

    def on_link_lost(self, peer: Peer) -> None:
        cluster = self._cluster
        self._links.pop(peer.disk, None)
        self._tell_all()
        member = cluster.members.live.get(peer.disk)
        if member is not None and cluster.roles.is_open:
            suspect = Suspect(peer.disk, peer.incarnation, cluster.view.revision)
            self._lost[peer.disk] = suspect
            cluster.spawn(self._probe, member, suspect)

    async def _probe(self, member: Member, suspect: Suspect) -> None:
        """The revision is asked of etcd, because this node's view of it may be behind.

        A placement that the suspect wrote before it died would then pass for a sign of life.
        """
        if not await refuses_connections(member):
            return
        revision = suspect.revision
        with suppress(EtcdError):
            _, revision = await self._cluster.etcd.get(BASE_KEY)
        if self._lost.get(member.disk) is suspect:
            self._refusing[member.disk] = suspect._replace(revision=revision)
            self._cluster.node.now(self.review)

    def _tell_all(self) -> None:
        linked = self._cluster.peers.linked
        for peer in linked.values():
            peer.send([LINKS, list(linked)], 0)
        self.review()

    def on_links(self, peer: Peer, message: list[Any]) -> None:
        self._links[peer.disk] = message[1]
        self.review()

    def review(self) -> None:
        members, roles = self._cluster.members, self._cluster.roles
        gone = evidently_gone(members.me.disk, members.incarnations, self._links, self._refusing)
        if gone != roles.gone:
            if gone is not None:
                log.warning("node %s seems to have stopped", members.name_of(gone.disk))
            roles.gone = gone
            roles.review_all()

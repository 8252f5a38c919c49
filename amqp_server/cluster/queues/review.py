"""Give a queue its role on this node: leader, way to the leader, or down.

A review works that out from the placement, the leases and the links. It can be repeated at any
time, and puts the queue among the watched ones while something is under way.
"""

import logging

from amqp_server.cluster import placement as placing
from amqp_server.cluster.links.messages import PLACEMENT
from amqp_server.cluster.links.peers import Peer
from amqp_server.cluster.placement import HUNG, SLOW, WELL, Member
from amqp_server.cluster.queues.leader_queue import LeaderQueue
from amqp_server.cluster.queues.queue import ClusterQueue
from amqp_server.cluster.queues.remote_queue import RemoteQueue
from amqp_server.cluster.queues.roles import TICKS_PER_S, Roles
from amqp_server.cluster.replication.replication import Surroundings

log = logging.getLogger(__name__)

_PATIENCE_TICKS = 20  # for a leader, besides its lease, before the queue counts as down
_HANDOVER_TICKS = 32


def review(roles: Roles, queue: ClusterQueue) -> None:
    leading, remote = queue.failover.leader, queue.failover.remote
    if leading is not None:
        _review_leader(roles, queue, leading)
    elif not placing.may_lead(queue.placement, roles.members.me, queue.durable):
        _review_other(roles, queue)
    elif roles.members.loss is not None:  # the rebuild may yet find this node outdated
        roles.watched[queue] = None
    # A leader that hands over first says what became of our publishes.
    elif remote is None or remote.peer.disk not in roles.members.live:
        _lead(roles, queue)


# This node leads


def _lead(roles: Roles, queue: ClusterQueue) -> None:
    placement, me = queue.placement, roles.members.me
    roles.step_back(queue)
    roles.mirrors.stop(queue.id)
    is_taking_over = placement.epoch > 0 and placement.in_sync[me.disk] == me.incarnation
    leading = queue.make_leader(roles.copy_of(queue))
    unsettled = roles.unsettled.pop(queue.id, None)
    if unsettled is not None and unsettled.revision >= placement.revision:
        leading.machine.proposal = unsettled
    leading.start(is_taking_over)
    if is_taking_over:
        log.info("now leading %s", queue.describe())
        for peer in roles.peers.linked.values():
            peer.send([PLACEMENT, queue.id, placement], 0)
    _review_leader(roles, queue, leading)
    leading.serve()


def _review_leader(roles: Roles, queue: ClusterQueue, leading: LeaderQueue) -> None:
    machine, failover = leading.machine, queue.failover
    leading.review(surroundings(roles, queue, leading))
    if machine.proposal is not None:
        roles.proposals.propose(queue.id, machine.proposal)
    if not machine.is_leaving:
        failover.trouble = None
    elif failover.waited_ticks > _HANDOVER_TICKS:
        failover.trouble = "its leader is being changed, and etcd does not answer"
        failover.unpark()
    if leading.absent.nodes or not machine.is_at_rest():
        roles.watched[queue] = None


def surroundings(roles: Roles, queue: ClusterQueue, leading: LeaderQueue) -> Surroundings:
    me = roles.members.me
    # A mirror that has stopped answering is avoided, like one whose disk is slow.
    usable = [
        each._replace(disk_state=max(each.disk_state, SLOW))
        if leading.machine.is_resting(each.disk)
        else each
        for each in roles.usable()
    ]
    holders = [*queue.placement.in_sync, *leading.machine.sessions]
    wanted = placing.wanted_disks(queue.rule(), queue.id, me.disk, holders, usable)
    heirs = placing.heirs(queue.id, me, wanted, usable)
    ailing = [each.disk for each in usable if each.disk_state != WELL]
    # Records can't go to a node until its clock is known.
    linked = {disk: roles.peers.incarnations[disk] for disk in roles.peers.clock_offsets}
    is_hung = me.disk_state == HUNG
    return Surroundings(linked, roles.present(queue), wanted, heirs, ailing, is_hung)


# Another node leads, or none


def _review_other(roles: Roles, queue: ClusterQueue) -> None:
    me, placement, live = roles.members.me, queue.placement, roles.members.incarnations
    rule, gone = queue.rule(), roles.gone
    barred = placing.barred(rule, placement, roles.members.known)
    rightful = placing.rightful_leader(queue.id, placement, live, queue.durable, barred, gone)
    if rightful == me.disk and live[me.disk] == me.incarnation:
        takeover = placing.takeover(placement, me.disk, roles.present(queue), rule.min_copies)
        roles.proposals.propose(queue.id, takeover)
        roles.watched[queue] = None
    leader = roles.peers.linked.get(placement.leader)
    if leader is not None:
        roles.mirrors.offer_spare(queue, leader)
    if queue.failover.remote is not None and queue.failover.remote.is_attached:
        queue.failover.waited_ticks = 0
    else:
        _seek_leader(roles, queue, leader, rightful)


def _seek_leader(
    roles: Roles, queue: ClusterQueue, peer: Peer | None, rightful: str | None
) -> None:
    """`peer` is the node that the placement names as the leader, if there is a link to it."""
    placement, failover, members = queue.placement, queue.failover, roles.members
    is_there = peer is not None and _may_lead(roles, queue, peer)
    if rightful is None and not is_there:
        failover.go_down(_why_down(roles, queue))
    elif failover.waited_ticks > _PATIENCE_TICKS + TICKS_PER_S * members.longest_lease_s:
        failover.go_down(f"its node {members.name_of(placement.leader)} can't be reached")
    elif is_there or rightful != placement.leader:
        failover.trouble = None
    if peer is not None and is_there and failover.remote is None and failover.needs_leader():
        failover.remote = RemoteQueue(queue, queue.id, peer)
    if failover.needs_leader() or (not is_there and not queue.is_down()):
        roles.watched[queue] = None


def _may_lead(roles: Roles, queue: ClusterQueue, peer: Peer) -> bool:
    """Judge by its link's incarnation, since our view of etcd may be behind."""
    member = roles.members.known.get(peer.disk) or Member(peer.disk, peer.name, 0, "", 0)
    as_linked = member._replace(incarnation=peer.incarnation)
    return placing.may_lead(queue.placement, as_linked, queue.durable)


def _why_down(roles: Roles, queue: ClusterQueue) -> str:
    rule, placement, known = queue.rule(), queue.placement, roles.members.known
    barred, name_of = placing.barred(rule, placement, known), roles.members.name_of
    if placing.needs_promotion(rule, placement, known):
        where = ", ".join(sorted(map(name_of, barred)))
        cause = f"the repair or restore of {where}" if where else "its nodes were forgotten"
        return (
            f"no copy is known to be complete since {cause}; "
            "choose one with `amqp-server cluster promote`, or delete it if no node has one"
        )
    names = [name_of(disk) for disk in placement.in_sync if disk not in barred and disk in known]
    if len(names) == 1:
        return f"its node {names[0]} is away, and no other has all its messages"
    return f"its nodes {', '.join(names)} are away, and no other has all its messages"

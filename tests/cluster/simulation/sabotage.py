"""Break one rule of the shipped code for a while, by an edit of its source text."""

import inspect
from contextlib import contextmanager
from pathlib import Path
from types import CodeType

from amqp_server.cluster import placement
from amqp_server.cluster.queues import review
from amqp_server.cluster.queues.failover import Failover
from amqp_server.cluster.queues.leader_queue import LeaderQueue
from amqp_server.cluster.queues.mirrors import Mirrors
from amqp_server.cluster.queues.replicator import Replicator
from amqp_server.cluster.queues.roles import Roles
from amqp_server.cluster.replication import differences
from amqp_server.cluster.replication.copies import Copy, Recorder
from amqp_server.cluster.replication.replication import Leader


def _code_named(code, name):
    if code.co_qualname == name:
        return code
    found = (_code_named(each, name) for each in code.co_consts if isinstance(each, CodeType))
    return next(filter(None, found), None)


@contextmanager
def sabotaged(function, old, new):
    """Run `function` with `old`, which must occur once in it, replaced. It can't be compiled."""
    real, source = function.__code__, inspect.getsource(function)
    assert source.count(old) == 1, f"{old!r} must occur once in {function.__qualname__}"
    module = Path(real.co_filename).read_text().replace(source, source.replace(old, new))
    function.__code__ = _code_named(compile(module, real.co_filename, "exec"), real.co_qualname)
    try:
        yield
    finally:
        function.__code__ = real


# By the fault: the function, its text, what replaces that, and words from a script that then fails.
SABOTAGES = {
    # Placement
    "a takeover keeps the epoch": (
        placement.takeover,
        "epoch + 1",
        "epoch",
        "wrongly_thought_dead",
    ),
    "a stale copy is promoted": (
        placement.rightful_leader,
        "or restarted",
        "or sorted(live)",
        "stale_copy_is_never",
    ),
    "a restarted copy is preferred": (
        placement.rightful_leader,
        "complete or restarted",
        "restarted or complete",
        "restarted_leader_gives_way",
    ),
    "a restored copy takes over": (
        placement.rightful_leader,
        " and disk not in unfit",
        "",
        "restored_copy_waits",
    ),
    "a restarted leader carries on": (
        placement.may_lead,
        " and len(placement.in_sync) == 1",
        "",
        "restarted_leader_gives_way",
    ),
    "a hung disk is wanted": (
        placement.fit_for,
        "each.disk_state != HUNG",
        "True",
        "mirror_whose_disk_hangs",
    ),
    "a quorum of one": (placement.copy_rule, "min(copies, 2)", "1", "reaches_no_other_node"),
    # Replication
    "a proposed set isn't waited for": (Leader._members, ", *proposed]", "]", "both_sets"),
    "the leader's sync isn't waited for": (
        Leader._commit,
        "self._synced",
        "self.index",
        "leader_whose_disk_hangs",
    ),
    "a mirror joins early": (
        Leader._is_level,
        "self._held[disk] >= self.committed",
        "True",
        "new_mirror_joins",
    ),
    "a gap is overlooked": (
        Leader.on_holding,
        "is_complete or session.is_gapless",
        "True",
        "mirror_has_missed",
    ),
    "an extra mirror stays": (
        Leader._new_set,
        "(is_lost or is_extra)",
        "is_lost",
        "no_longer_wants",
    ),
    "a hung leader waits for itself": (
        Leader._handover,
        " and not around.is_hung",
        "",
        "leader_whose_disk_hangs",
    ),
    # Roles
    "a replaced leader carries on": (
        Roles.set_placement,
        "leader.close()",
        "pass",
        "paused_leader",
    ),
    "a takeover flags nothing": (
        review._lead,
        "start(is_taking_over)",
        "start(False)",
        "consumer_on_a_third_node",
    ),
    "a lost node keeps its deliveries": (
        Roles.on_link_lost,
        "host.close()",
        "pass",
        "broken_link_nacks",
    ),
    # The leader, and the way to it
    "a confirm doesn't wait for mirrors": (
        LeaderQueue.publish,
        "replicator.safe()",
        "None",
        "every_sync",
    ),
    "an old leader confirms what it had": (
        Replicator._fail_uncommitted,
        "FAILED",
        "ACCEPTED",
        "paused_leader",
    ),
    "a broken link confirms": (
        Failover.detach,
        "resolve(FAILED)",
        "resolve(ACCEPTED)",
        "broken_link_nacks",
    ),
    "numbers are reused": (
        Copy.number_from,
        "start_pages(first_page)",
        "start_pages(0)",
        "number_their_messages",
    ),
    "removals aren't mirrored": (
        Recorder.remove,
        "self._record(",
        "slice(",
        "acknowledgement_outlasts",
    ),
    # Mirrors and copies
    "a mirror answers before its sync": (
        Mirrors._apply,
        "queue.vhost.catalog.all_synced().when_ready(answer)",
        "answer()",
        "every_sync",
    ),
    "nothing is offered": (
        Mirrors._offer,
        "unseen_messages(self._roles.copy_of(queue), seen)",
        "None",
        "put_back_unnoticed",
    ),
    "a spare is discarded without comparing": (
        Mirrors.on_discard,
        "not self._offer(peer, queue, message[3])",
        "True",
        "spare_copy_is_discarded",
    ),
    "a mirror is trimmed without evidence": (
        differences._settled,
        " if seen[slot]",
        "",
        "put_back_unnoticed",
    ),
    "what is damaged counts as seen": (
        Copy.seen_spans,
        "self._damaged(role)",
        "[]",
        "damaged_on_its_disk",
    ),
    "what was seen is saved ahead of the fact": (
        Copy.save,
        "seen.spans()",
        "[[0, 1 << 62]]",
        "put_back_unnoticed",
    ),
    "what was seen is never saved": (Copy.save, "seen.spans()", "[]", "does_not_come_back"),
}

"""The rows of the failure table in docs/cluster.md that the state machine alone decides.

Each step also checks that every copy in the in-sync set holds every confirmed message.
"""

import pytest
from cluster.simulation.world import QUORUM, World, mirrored

from amqp_server.cluster.placement import Suspect, evidently_gone
from amqp_server.cluster.replication.replication import GRACE_TICKS, STALL_TICKS, STRANDED_TICKS


def holds(node, message):
    return message in node.store.copy.values()


def is_confirmed(world, message):
    return message in world.ledger.owed


def confirmed(world, node, is_persistent=True):
    message = world.publish(node, is_persistent)
    world.flow()
    assert is_confirmed(world, message)
    return message


def started(rule):
    world = World(rule)
    world.run()
    return world, *world.nodes


def kill(world, node):
    """Its last requests don't reach etcd."""
    node.crash()
    world.etcd.requests = [each for each in world.etcd.requests if each[0] != node.disk]
    world.etcd.expire(node.disk)


def revive(world, node):
    node.start()
    world.link_all()


def cut(world, one, other):
    """Both ends notice, and nothing that was on its way arrives."""
    one.lose_link(other.disk)
    other.lose_link(one.disk)


def test_a_paused_leader_that_outlives_its_lease_confirms_nothing():
    world, a, b, _ = started(mirrored("nodes", ["a", "b"]))
    a.is_paused = True
    world.etcd.expire("a")
    world.run(3)
    assert b.leader
    a.is_paused = False
    late = world.publish(a)
    world.flow([b])
    assert not holds(b, late)
    world.flow()
    assert not is_confirmed(world, late)
    assert not a.leader


def test_a_leader_that_is_wrongly_thought_dead_confirms_nothing_more():
    world, a, b, _ = started(mirrored("nodes", ["a", "b"]))
    kept = confirmed(world, a)
    b.suspect(a)
    world.swap()
    world.catch_up(b)
    late = world.publish(a)
    world.run(3)
    assert (a.leader, is_confirmed(world, late), holds(b, kept)) == (None, False, True)
    confirmed(world, b)


def test_two_running_nodes_that_suspect_each_other_do_not_pass_a_queue_to_and_fro():
    world, a, b, c = started(QUORUM)
    kill(world, c)
    world.run(3)
    cut(world, a, b)
    a.suspect(b)
    b.suspect(a)
    world.run(STRANDED_TICKS - 2)
    assert (world.placement.epoch, world.placement.leader) == (1, "b")


def test_a_restarted_copy_does_not_take_over_from_a_complete_one_that_it_suspects():
    world, a, b, _ = started(mirrored("nodes", ["a", "b"]))
    confirmed(world, a, is_persistent=False)
    b.crash()
    b.start()
    b.suspect(a)
    assert not world.etcd.requests


@pytest.mark.parametrize(
    ("links", "incarnation", "is_gone"),
    [
        pytest.param({"c": ["b"]}, 1, True, id="all have lost it"),
        pytest.param({"c": ["a", "b"]}, 1, False, id="another node reaches it"),
        pytest.param({}, 1, False, id="this node reaches no one"),
        pytest.param({"c": ["b"]}, 4, False, id="it has started again"),
    ],
)
def test_a_node_that_refuses_connections_is_gone_only_if_all_agree(links, incarnation, is_gone):
    suspects = {"a": Suspect("a", 1, 3), "c": Suspect("c", 3, 3)}
    gone = evidently_gone("b", {"a": incarnation, "b": 2, "c": 3}, links, suspects)
    assert gone == (suspects["a"] if is_gone else None)


def test_a_mirror_stays_in_the_set_through_a_short_break_of_its_link_and_not_a_long_one():
    world, a, b, _ = started(mirrored("all"))
    cut(world, a, b)
    message = world.publish(a)
    world.run(GRACE_TICKS - 1)
    world.link_all()
    world.run()
    assert (world.placement.revision, is_confirmed(world, message)) == (0, True)
    cut(world, a, b)
    message = world.publish(a)
    world.run(GRACE_TICKS + 1)
    assert (list(world.placement.in_sync), is_confirmed(world, message)) == (["a", "c"], True)


def test_a_promotion_loses_to_an_earlier_change_of_the_set():
    world, a, b, _ = started(mirrored("nodes", ["a", "b"]))
    cut(world, a, b)
    world.run(GRACE_TICKS, has_etcd=False)
    world.etcd.expire("a")
    world.catch_up(b)
    assert [request[0] for request in world.etcd.requests] == ["a", "b"]
    world.swap()
    world.catch_up(a)
    confirmed(world, a)
    world.run(3)
    assert (world.placement.leader, b.leader) == ("a", None)


def test_while_a_change_of_the_set_is_unsettled_confirms_wait_for_both_sets():
    world, a, b, _ = started(mirrored(None))
    world.rule = mirrored("nodes", ["a", "b"])
    world.catch_up(a)
    world.flow()
    assert "b" in a.leader.proposal.in_sync
    cut(world, a, b)
    message = world.publish(a)
    world.run(3 * GRACE_TICKS, has_etcd=False)
    assert not is_confirmed(world, message)
    world.run(3)  # the old request adds b after all, and then a drops it
    assert is_confirmed(world, message)
    assert list(world.placement.in_sync) == ["a"]


def test_a_confirm_waits_for_the_sync_of_every_copy_and_outlasts_a_power_loss():
    world, a, b, c = started(mirrored("all"))
    message = world.publish(a)
    world.flow([a, b])
    c.receive("a")
    world.flow([a, b])
    assert holds(c, message)
    assert not is_confirmed(world, message)
    world.flow()
    assert is_confirmed(world, message)
    for node in world.nodes:
        kill(world, node)
    revive(world, c)
    world.run(3)
    assert c.leader
    assert holds(c, message)


def test_a_mirror_leaves_the_set_in_etcd_before_confirms_go_without_it():
    world, a, _, c = started(mirrored("all"))
    kill(world, c)
    message = world.publish(a)
    world.run(3 * GRACE_TICKS, has_etcd=False)
    assert not is_confirmed(world, message)
    world.run()
    assert is_confirmed(world, message)


def test_a_stale_copy_is_never_promoted():
    world, a, b, _ = started(mirrored("nodes", ["a", "b"]))
    kill(world, b)
    world.run(2)
    message = confirmed(world, a)
    kill(world, a)
    revive(world, b)
    world.run(3 * GRACE_TICKS)
    assert not any(node.leader for node in world.nodes)
    revive(world, a)
    world.run(3)
    assert holds(b, message)


def test_a_wiped_node_is_not_taken_for_the_copy_that_it_had():
    world, a, b, _ = started(mirrored("nodes", ["a", "b"]))
    confirmed(world, a)
    kill(world, a)
    kill(world, b)
    revive(world, world.wipe(b))
    world.run(3 * GRACE_TICKS)
    assert not any(node.leader for node in world.nodes)


def test_an_old_leader_that_returns_hands_over_what_only_it_had_and_drops_what_was_settled():
    world, a, b, _ = started(mirrored("nodes", ["a", "b"]))
    confirmed(world, a)
    cut(world, a, b)
    extra = world.publish(a)
    world.flow()
    kill(world, a)
    world.run(3)
    assert not holds(b, extra)
    b.settle(*b.store.copy)
    revive(world, a)
    world.run(3)
    assert list(a.store.copy.values()) == list(b.store.copy.values()) == [extra]
    assert world.placement.in_sync.keys() == {"a", "b"}


def test_a_mirror_that_is_ahead_of_the_new_leader_never_lacks_a_message_meanwhile():
    world, a, *others = started(mirrored("all"))
    message = confirmed(world, a)
    live = {node.disk: node.me.incarnation for node in others}
    heir = world.placing.rightful_leader(world.queue_id, world.placement, live, True, set(), None)
    behind, ahead = sorted(others, key=lambda node: node.disk != heir)
    cut(world, a, behind)
    a.move(*a.store.copy)
    extra = world.publish(a)
    world.flow()
    assert holds(ahead, extra)
    kill(world, a)
    world.run(3)
    assert behind.leader
    assert ahead.store.copy == behind.store.copy
    assert set(ahead.store.copy.values()) == {message, extra}


def test_a_restarted_leader_gives_way_to_a_complete_copy_and_gets_its_transient_messages_back():
    world, a, b, _ = started(mirrored("nodes", ["a", "b"]))
    transient = confirmed(world, a, is_persistent=False)
    a.crash()
    revive(world, a)
    assert not holds(a, transient)
    world.run(3)
    assert b.leader
    assert holds(a, transient)


def test_a_new_mirror_joins_the_set_only_once_it_holds_all_that_is_committed():
    world, a, b, _ = started(mirrored(None))
    messages = [confirmed(world, a) for _ in range(5)]
    world.rule = mirrored("nodes", ["a", "b"])
    world.catch_up(a)
    while a.leader.proposal is None:
        messages.append(world.publish(a))
        world.flow([a])
        assert is_confirmed(world, messages[-1]) or a.leader.sessions["b"].is_complete
        world.flow([b])
        world.flow([a])
    assert world.ledger.owed <= set(b.store.synced.copy.values())
    world.run()
    assert all(holds(b, message) for message in messages)
    assert "b" in world.placement.in_sync


def test_a_quorum_leader_that_reaches_no_other_node_gives_way():
    world, a, b, c = started(QUORUM)
    message = confirmed(world, a)
    cut(world, a, b)
    cut(world, a, c)
    world.run(STRANDED_TICKS + GRACE_TICKS + 3)
    [leader] = [node for node in world.nodes if node.leader]
    assert leader is not a
    confirmed(world, leader)
    assert holds(b, message)
    assert holds(c, message)


def test_a_mirror_whose_answers_overtake_each_other_stays_in_sync():
    world, a, b, _ = started(mirrored("nodes", ["a", "b"]))
    messages = [world.publish(a), world.publish(a, is_persistent=False)]
    world.flow([b])
    answers = a.links["b"].inboxes["a"]
    assert len(answers) == 2
    answers.reverse()
    while answers:
        a.receive("b")
    world.flow()
    assert all(is_confirmed(world, message) for message in messages)
    before = world.placement
    world.run(STALL_TICKS + 4)
    assert world.placement == before

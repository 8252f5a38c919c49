"""The rows of the failure table in docs/cluster.md, step by step in the simulation.

Each step also checks that every copy in the in-sync set holds every confirmed message.
"""

from contextlib import contextmanager
from functools import partial
from itertools import cycle

import msgpack
import pytest
from cluster.simulation.world import QUORUM, World, mirrored

from amqp_server.broker.queues.backend import RETURN
from amqp_server.cluster.links.messages import HOLDING
from amqp_server.cluster.placement import HUNG, Suspect, evidently_gone
from amqp_server.cluster.replication.replication import GRACE_TICKS, STALL_TICKS, STRANDED_TICKS

ON_A_AND_B = mirrored("nodes", ["a", "b"])
SCRIPTS = {}  # by name, for `test_simulation` to run against broken rules


def script(policy):
    """Make a test of a story, which gets the world and its three machines."""

    def decorate(story):
        def test():
            world = World(policy)
            world.play(partial(story, world, *world.machines))

        SCRIPTS[story.__name__] = test
        return test

    return decorate


def is_confirmed(world, message):
    return message in world.ledger.confirmed


async def confirmed(world, machine, is_persistent=True, size_bytes=0):
    message = machine.client.publish(is_persistent, size_bytes)
    await world.flow()
    assert is_confirmed(world, message)
    return message


async def taken(world, machine):
    """The message that a get brings, which is left unsettled."""
    machine.client.get()
    await world.flow()
    assert machine.client.unsettled
    return machine.client.unsettled[-1][1]


def kill(world, machine):
    """Its last requests don't reach etcd."""
    machine.crash()
    world.etcd.requests = [it for it in world.etcd.requests if it.connection is not machine.etcd]
    world.etcd.expire(machine.id)


async def revive(world, machine):
    machine.start()
    await world.run_until(machine.is_ready, f"{machine} doesn't start")
    await world.run(2)


async def cut(world, one, other):
    """Both ends notice, nothing that was on its way arrives, and they can't link again."""
    [sock] = [each for each in one.sockets if each.other_machine is other]
    sock.snap()
    for end in sock, sock.other_end:
        end.machine.receive([end])
    world.partitions.add(frozenset([one, other]))
    await world.react()


@contextmanager
def stalled_etcd(world):
    world.etcd.is_stalled = True
    yield
    world.etcd.is_stalled = False
    world.let_etcd_through()


def proposers(world):
    """The machines whose changes of the placement are on their way to etcd, in order."""
    machines = {machine.etcd: machine for machine in world.machines}
    swaps = [each for each in world.etcd.requests if "request_txn" in str(each.body)]
    return [(machines[each.connection], each) for each in swaps]


# Changes of leader


@script(ON_A_AND_B)
async def test_a_paused_leader_that_outlives_its_lease_confirms_nothing(world, a, b, *_):
    a.pause()
    world.etcd.expire(a.id)
    await world.run()
    assert b.leader
    a.etcd.is_late = True
    a.pause(False)
    late = a.client.publish()
    await world.flow([b])
    assert not b.holds(late)
    await world.flow()
    assert not is_confirmed(world, late)
    assert not a.leader


@script(ON_A_AND_B)
async def test_a_leader_that_is_wrongly_thought_dead_confirms_nothing_more(world, a, b, c):
    kept = await confirmed(world, a)
    a.is_refusing = a.etcd.is_late = True
    await cut(world, a, b)
    await cut(world, a, c)
    await world.flow()
    assert world.leaders() == [a, b]
    late = a.client.publish()
    world.partitions.clear()
    await world.run(3)
    assert (a.leader, is_confirmed(world, late), b.holds(kept)) == (None, False, True)
    await confirmed(world, b)


@script(ON_A_AND_B)
async def test_a_mirror_whose_view_of_etcd_lags_takes_over_from_a_dead_leader(world, a, b, c):
    await cut(world, a, b)
    await world.run(GRACE_TICKS + 2)
    b.etcd.is_late = True
    world.partitions.clear()
    await world.run_until(lambda: b in world.in_sync(), "b doesn't catch up")
    a.crash()
    a.is_refusing = True
    await world.flow()
    b.etcd.is_late = False
    world.let_etcd_through()
    await world.flow()
    assert world.leaders() == [b]


@script(QUORUM)
async def test_two_nodes_that_suspect_each_other_do_not_pass_a_queue_to_and_fro(world, a, b, c):
    kill(world, c)
    await world.run(3)
    a.is_refusing = b.is_refusing = True
    await cut(world, a, b)
    await world.run(STRANDED_TICKS - 2)
    assert (world.placement.epoch, world.placement.leader) == (1, b.id)


@script(ON_A_AND_B)
async def test_a_restarted_copy_does_not_take_over_from_a_complete_one_it_suspects(world, a, b, c):
    await confirmed(world, a, is_persistent=False)
    a.etcd.is_late = True  # so that the set goes on naming b's last run
    b.crash()
    await revive(world, b)
    a.is_refusing = True
    await cut(world, a, b)
    await cut(world, a, c)
    await world.flow()
    assert b.node.cluster.roles.gone.disk == a.id
    assert (world.placement.epoch, world.leaders()) == (0, [a])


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


@script(ON_A_AND_B)
async def test_a_promotion_loses_to_an_earlier_change_of_the_set(world, a, b, *_):
    with stalled_etcd(world):
        await cut(world, a, b)
        await world.run(GRACE_TICKS + 1)
        world.etcd.expire(a.id)
        b.etcd.allow_events(world.etcd.now.revision)
        await world.flow()
        assert [machine for machine, _ in proposers(world)] == [a, b]
    await world.run(4)
    await confirmed(world, a)
    assert (world.placement.leader, b.leader) == (a.id, None)


@script(ON_A_AND_B)
async def test_a_stale_copy_is_never_promoted(world, a, b, *_):
    kill(world, b)
    await world.run(2)
    message = await confirmed(world, a)
    kill(world, a)
    await revive(world, b)
    await world.run(3 * GRACE_TICKS)
    assert not world.leaders()
    await revive(world, a)
    assert b.holds(message)


@script(ON_A_AND_B)
async def test_a_wiped_node_is_not_taken_for_the_copy_that_it_had(world, a, b, *_):
    await confirmed(world, a)
    kill(world, a)
    b = world.wipe(b)
    await revive(world, b)
    await world.run(3 * GRACE_TICKS)
    assert not world.leaders()


@script(QUORUM)
async def test_a_wiped_node_at_its_old_address_keeps_its_links(world, *machines):
    machine, old_ids = machines[-1], [""]
    while machine.id > max(old_ids):  # until it would dial itself, since the lower id dials
        old_ids.append(machine.id)
        await revive(world, machine := world.wipe(machine))
    await world.run(4)
    sockets = [list(each.sockets) for each in world.machines]
    await world.tick()
    assert [each.sockets for each in world.machines] == sockets
    assert [len(each) for each in sockets] == [2, 2, 2]
    await confirmed(world, machine)


@script(ON_A_AND_B)
async def test_a_restored_copy_waits_for_the_one_that_has_lost_nothing(world, a, b, *_):
    b.back_up()
    message = await confirmed(world, a)
    kill(world, a)
    b.put_back(b.backups[0], has_stamp=False)
    await revive(world, b)
    assert not world.leaders()
    await revive(world, a)
    assert b.holds(message)


@script(ON_A_AND_B)
async def test_a_restarted_leader_gives_way_and_gets_its_transient_messages_back(world, a, b, *_):
    transient = await confirmed(world, a, is_persistent=False)
    b.etcd.is_late = True  # so that a is back before b has taken over
    a.crash()
    a.start()
    assert not a.holds(transient)
    await world.run_until(a.is_ready, "a doesn't start")
    assert not a.leader
    b.etcd.is_late = False
    world.let_etcd_through()
    await world.run(3)
    assert b.leader
    assert a.holds(transient)


@script(QUORUM)
async def test_a_quorum_leader_that_reaches_no_other_node_gives_way(world, a, b, c):
    message = await confirmed(world, a)
    await cut(world, a, b)
    await cut(world, a, c)
    alone = a.client.publish()
    await world.run(STRANDED_TICKS + GRACE_TICKS + 3)
    [leader] = world.leaders()
    assert leader is not a
    await confirmed(world, leader)
    assert (b.holds(message), c.holds(message), is_confirmed(world, alone)) == (True, True, False)


@script(QUORUM)
async def test_a_leader_whose_disk_hangs_hands_over_what_it_cannot_sync(world, a, b, *_):
    a.disk_state = HUNG
    a.client.publish()
    barrier = a.node.now(a.leader.barrier)
    await world.flow()
    assert not barrier.is_ready
    await world.run_until(lambda: not a.leader, "it waits for a hung disk")
    await world.run()
    await confirmed(world, b)


@script(ON_A_AND_B)
async def test_a_consumer_on_a_third_node_carries_on_after_a_failover(world, a, b, c):
    c.client.subscribe()
    message = await confirmed(world, c)
    kill(world, a)
    await world.run(2)
    deliveries = [(number, each.redelivered) for each, number in c.client.unsettled]
    assert deliveries == [(message, False), (message, True)]


@script(ON_A_AND_B)
async def test_a_broken_link_nacks_its_publishes_and_returns_its_deliveries(world, a, b, c):
    message = await confirmed(world, c)
    await taken(world, c)
    under_way = c.client.publish()
    await cut(world, a, c)
    assert (is_confirmed(world, under_way), await taken(world, a)) == (False, message)


@script(ON_A_AND_B)
async def test_an_acknowledgement_outlasts_a_failover(world, a, b, c):
    await confirmed(world, a)
    await taken(world, c)
    c.client.settle()
    await world.flow()
    kill(world, a)
    await world.run()
    assert (world.leaders(), b.held()) == ([b], {})


@script(ON_A_AND_B)
async def test_an_old_leader_and_a_new_one_number_their_messages_apart(world, a, b, *_):
    a.etcd.is_late = True
    await cut(world, a, b)
    a.client.publish()
    world.etcd.expire(a.id)
    await world.flow()
    await confirmed(world, b)
    assert len(a.held() | b.held()) == 2


# The in-sync set


@script(mirrored("all"))
async def test_a_mirror_that_the_policy_no_longer_wants_leaves_the_set(world, a, b, c):
    await confirmed(world, a)
    world.set_policy(c, ON_A_AND_B)
    await world.run(2)
    assert (world.in_sync(), c.copy) == ([a, b], None)


@script(ON_A_AND_B)
async def test_a_mirror_whose_disk_hangs_is_dropped_and_not_chosen_again(world, a, b, *_):
    b.disk_state = HUNG
    message = a.client.publish()
    await world.run_until(lambda: is_confirmed(world, message), "it waits for a hung disk")
    await world.run(STALL_TICKS + 2)
    assert (world.in_sync(), a.leader.machine.sessions) == ([a], {})


@script(ON_A_AND_B)
async def test_what_a_mirror_has_missed_is_not_confirmed_by_its_later_answers(world, a, b, *_):
    await cut(world, a, b)
    missed = a.client.publish()
    await world.flow()
    world.partitions.clear()
    await world.tick()
    turns = cycle([a, b])
    while b.id not in a.leader.machine.sessions:
        await world.flow([next(turns)])
    later = a.client.publish()
    await world.flow([b])
    await world.flow([a])
    assert (b.holds(later), b.holds(missed), is_confirmed(world, missed)) == (True, False, False)
    await world.flow()
    assert is_confirmed(world, missed)


@script(mirrored("all"))
async def test_a_mirror_stays_in_the_set_through_a_short_break_and_not_a_long_one(world, a, b, c):
    await cut(world, a, b)
    message = a.client.publish()
    await world.run(GRACE_TICKS - 2)
    world.partitions.clear()
    await world.run()
    assert (world.placement.revision, is_confirmed(world, message)) == (0, True)
    await cut(world, a, b)
    message = a.client.publish()
    await world.run(GRACE_TICKS + 1)
    assert (world.in_sync(), is_confirmed(world, message)) == ([a, c], True)


@script(mirrored(None))
async def test_while_a_change_of_the_set_is_unsettled_confirms_wait_for_both_sets(world, a, b, *_):
    world.set_policy(a, ON_A_AND_B)
    await world.react()
    with stalled_etcd(world):
        await world.flow()
        assert b.id in a.leader.machine.proposal.in_sync
        await cut(world, a, b)
        message = a.client.publish()
        await world.run(2 * GRACE_TICKS)
        assert not is_confirmed(world, message)
    await world.run(3)  # the old request adds b after all, and then a drops it
    assert (is_confirmed(world, message), world.in_sync()) == (True, [a])


@script(mirrored("all"))
async def test_a_confirm_waits_for_every_sync_and_outlasts_a_power_loss(world, a, b, c):
    for last in c, a:
        last.disk_state, state = HUNG, last.disk_state
        message = b.client.publish()
        await world.flow()
        assert (last.holds(message), is_confirmed(world, message)) == (True, False)
        last.disk_state = state
        await world.flow()
        assert is_confirmed(world, message)
    for machine in world.machines:
        kill(world, machine)
    await revive(world, c)
    assert await taken(world, c) == 0


@script(mirrored("all"))
async def test_a_mirror_leaves_the_set_in_etcd_before_confirms_go_without_it(world, a, b, c):
    with stalled_etcd(world):
        kill(world, c)
        message = a.client.publish()
        await world.run(2 * GRACE_TICKS)
        assert not is_confirmed(world, message)
    await world.flow()
    assert is_confirmed(world, message)


@script(mirrored(None))
async def test_a_new_mirror_joins_the_set_only_once_it_holds_all_that_is_committed(world, a, b, *_):
    messages = [await confirmed(world, a) for _ in range(5)]
    world.set_policy(a, ON_A_AND_B)
    while b not in world.in_sync():
        messages.append(a.client.publish())
        await world.react()
        a.sync()  # before it reads the mirror's answers
        await world.react()
        await world.flow([a])
        assert is_confirmed(world, messages[-1]) or a.leader.machine.sessions[b.id].is_complete
        if b not in world.in_sync():
            await world.flow([b])
    assert not b.unsynced(world.ledger.owed)
    await world.run()
    assert all(b.holds(message) for message in messages)


@script(ON_A_AND_B)
async def test_a_mirror_whose_answers_overtake_each_other_stays_in_sync(world, a, b, *_):
    messages = []
    for is_persistent in True, False:
        messages.append(a.client.publish(is_persistent))
        await world.flow([b])
    [sock] = a.arrivals()
    answers = sock.messages()
    assert [each[0] for each in answers] == [HOLDING, HOLDING]
    sock.inbox.clear()
    sock.inbox.append(msgpack.packb(answers[::-1]))
    await world.flow()
    assert all(is_confirmed(world, message) for message in messages)
    before = world.placement
    await world.run(STALL_TICKS + 4)
    assert world.placement == before


# Copies that differ


@script(ON_A_AND_B)
async def test_an_old_leader_hands_over_what_only_it_had_and_drops_the_settled(world, a, b, *_):
    await confirmed(world, a)
    await cut(world, a, b)
    extra = a.client.publish()
    await world.flow()
    kill(world, a)
    await world.run(3)
    assert not b.holds(extra)
    await taken(world, b)
    b.client.settle()
    world.partitions.clear()
    await revive(world, a)
    assert list(a.held().values()) == list(b.held().values()) == [extra]
    assert world.in_sync() == [a, b]


@script(mirrored("all"))
async def test_a_mirror_that_is_ahead_of_the_new_leader_never_lacks_a_message(world, a, b, c):
    message = await confirmed(world, a)
    await taken(world, a)
    await cut(world, a, b)
    a.client.settle(RETURN)  # which moves it to another backlog
    extra = a.client.publish()
    await world.flow()
    assert c.holds(extra)
    kill(world, a)
    c.etcd.is_late = True
    world.etcd.expire(c.id)  # so that b takes over, and c is its mirror only for a while
    await world.flow()
    c.etcd.is_late = False
    world.let_etcd_through()
    await world.run(6)
    assert b.leader
    assert c.held() == b.held()
    assert set(c.held().values()) == {message, extra}


@script(ON_A_AND_B)
async def test_a_leader_that_is_put_back_unnoticed_gets_its_messages_back(world, a, b, *_):
    a.back_up()
    messages = {await confirmed(world, a, size_bytes=1_100_000) for _ in range(3)}  # a chunk each
    kill(world, b)
    a.put_back(a.backups[0])
    await revive(world, a)
    assert (world.leaders(), a.held()) == ([a], {})
    await revive(world, b)
    assert a.numbers() == b.numbers() == messages


@script(ON_A_AND_B)
async def test_a_leader_gets_what_is_damaged_on_its_disk_from_its_mirror(world, a, *_):
    message = await confirmed(world, a, size_bytes=20_000)
    assert a.damage()
    a.client.subscribe()
    await world.run(2)
    assert [number for _, number in a.client.unsettled] == [message]


@script(ON_A_AND_B)
async def test_a_spare_copy_is_discarded_only_after_it_has_given_what_it_has(world, a, b, c):
    a.back_up()
    message = await confirmed(world, a)
    kill(world, b)
    a.put_back(a.backups[0])
    await revive(world, a)
    world.set_policy(a, mirrored("nodes", ["a", "c"]))
    await world.run(2)
    await revive(world, b)
    await world.run_until(lambda: b.copy is None, "the spare copy stays")
    assert (a.holds(message), c.holds(message)) == (True, True)


@script(ON_A_AND_B)
async def test_a_settled_message_does_not_come_back_from_a_stale_copy(world, a, b, *_):
    await confirmed(world, a)
    kill(world, b)
    await world.run(2)
    await taken(world, a)
    a.client.settle()
    await world.run(24)  # in which it saves what it has seen
    kill(world, a)
    await revive(world, a)
    await revive(world, b)
    assert (world.in_sync(), a.held(), b.held()) == ([a, b], {}, {})


# An etcd that loses keys


@script(QUORUM)
async def test_a_rebuild_ends_though_etcd_goes_back_into_the_middle_of_it(world, a, *_):
    message = await confirmed(world, a)
    world.lose_etcd()
    await world.run_until(lambda: world.etcd.entry("base/"), "etcd isn't rebuilt")
    world.lose_etcd(next(it for it in world.etcd.history if "rebuild/writer" in it.entries))
    await world.run_until(lambda: world.etcd.entry("base/"), "etcd isn't rebuilt again")
    await world.run(4)
    await confirmed(world, a)
    assert await taken(world, a) == message

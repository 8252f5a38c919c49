"""Nodes change definitions, together or apart, and then their states are merged."""

import msgpack
from hypothesis import example, given, settings
from hypothesis import strategies as st

from amqp_server.broker.definitions import QueueDefinition
from amqp_server.cluster.etcd.cluster_state import ClusterState, homes_of, merge, merged_key
from amqp_server.cluster.etcd.definition_log import includes, version_of
from amqp_server.cluster.placement import Placement
from amqp_server.cluster.queues.queue import shared_form

NODES = "abcd"
ORDERS, BILLS, USER = ("queue", "/", "orders"), ("queue", "/", "bills"), ("user", "ann")
seeded = settings(derandomize=True, deadline=None, max_examples=300)
nodes = st.sampled_from(NODES)
changes = st.tuples(
    nodes, st.sampled_from(["define", "delete"]), st.sampled_from([ORDERS, BILLS, USER])
)
histories = st.lists(changes | st.tuples(nodes, st.just("follow"), nodes), max_size=20)


def after_learning(state, definitions):
    """As `EtcdBackup` records them."""
    depth = sum(version_of(definitions).values())
    depths = {
        key: state.depths[key] if state.definitions.get(key) == value else depth
        for key, value in definitions.items()
    }
    return state._replace(definitions=definitions, depths=depths)


def continues(state, earlier):
    return includes(version_of(state.definitions), version_of(earlier.definitions))


def states_after(history):
    vhost = msgpack.packb(["vhost", "/"])
    states = dict.fromkeys(NODES, ClusterState(0, {vhost: b"\x80"}, {vhost: 0}, True, {}))
    for number, (node, step, subject) in enumerate(history):
        state = states[node]
        if step == "follow":
            if continues(states[subject], state):
                states[node] = after_learning(state, states[subject].definitions)
            continue
        key, author = msgpack.packb(subject), msgpack.packb(["author", node])
        count = version_of(state.definitions).get(author, 0)
        queue = QueueDefinition("/", "", "classic" if number % 5 else "quorum", number % 4 < 3)
        value = shared_form(queue, str(number), Placement(0, 0, node, {node: 1}))
        definitions = state.definitions | {key: msgpack.packb(value)}
        definitions[author] = msgpack.packb(count + 1)
        if step == "delete":
            del definitions[key]
        states[node] = after_learning(state, definitions)
    return list(states.values())


def heir_of(queue_id, definitions):
    passed = []
    while merged_key(queue_id) in definitions:
        assert queue_id not in passed, f"{passed} were merged into each other"
        passed.append(queue_id)
        queue_id = msgpack.unpackb(definitions[merged_key(queue_id)])
    return queue_id


@seeded
@given(histories, st.permutations(range(len(NODES))))
def test_a_state_that_continues_all_others_is_taken_as_it_is(history, order):
    in_step = []
    for node, step, subject in history:
        in_step += [(node, "follow", other) for other in NODES] + [(node, step, subject)]
    states = states_after(in_step)
    latest = next(state for state in states if all(continues(state, each) for each in states))
    definitions, placements = merge([states[at] for at in order])
    assert (definitions, placements) == (latest.definitions, homes_of(latest.definitions))


# Node c learns of the first queue so late that it seems newer than the one that replaced it on a.
THREE_HISTORIES = [
    ("a", "define", ORDERS),
    ("b", "follow", "a"),
    ("a", "define", ORDERS),
    ("b", "define", USER),
    ("d", "follow", "b"),
    ("d", "define", USER),
    ("c", "follow", "d"),
    *[("a", "define", USER), ("b", "define", USER)] * 2,
]


@seeded
@given(histories)
@example(THREE_HISTORIES)
def test_every_queue_of_every_history_is_kept_or_merged_into_one_that_is(history):
    states = states_after(history)
    definitions, placements = merge(states)
    for state in states:
        assert includes(version_of(definitions), version_of(state.definitions))
        if all(continues(state, other) for other in states if continues(other, state)):
            for queue_id in homes_of(state.definitions):
                assert heir_of(queue_id, definitions) in placements

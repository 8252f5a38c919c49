"""What other clients see and may do between two steps of a long change, and what a crash keeps.

The broker runs in this process, so that a test can stop wherever it is interrupted.
"""

import random
import re
from functools import partial

import pytest
from fuzz.bench import Bench
from storage.simulation.node import count_steps

from amqp_server.broker import topology
from amqp_server.broker.auth.users import FULL_ACCESS
from amqp_server.broker.policies import Policy
from amqp_server.broker.queues.deletion import check_and_delete
from amqp_server.broker.session import Session
from amqp_server.management.definitions.fields import Fields
from amqp_server.management.definitions.import_plan import Plan, plan_at_once
from amqp_server.management.definitions.importing import importing
from amqp_server.runtime.future import Future
from amqp_server.wire.errors import ReplyCode, not_found
from amqp_server.wire.tables import NO_ARGUMENTS

MANY = 150


class Stepper(Bench):
    def __init__(self):
        super().__init__()
        self.chores, self.change = self.broker.scheduler.chores, self.broker.catalog.change
        self.vhost = self.broker.vhosts["/"]
        count_steps(self.chores)

    def session(self, vhost="/"):
        return Session(self.broker.vhosts[vhost], self.broker.users.by_name["guest"], "a test")

    def define(self, **sections):
        plan = plan_at_once(self.broker, Fields(sections))
        assert plan.problems == []
        plan.apply()
        self.settle()

    def start_import(self, **sections):
        return self.chores.run(importing(self.broker, Fields(sections), None, False))

    def declare(self, name, durable=False, exclusive=False, session=None):
        flags = durable, exclusive, False, NO_ARGUMENTS
        return self.change(partial(topology.declare_queue, session or self.session(), name, *flags))

    def turn_until(self, condition):
        while not condition():
            assert self.turn() or condition(), "nothing is left to do"

    def after_crashes(self, future, read):
        """What `read` finds after a crash in each turn, until the future is ready."""
        found = []
        while not future.is_ready:
            self.turn()
            found.append(read(self.crashed().broker))
        assert len(found) > 5
        return found


@pytest.fixture
def bench():
    return Stepper()


def queues(count, vhost="/"):
    return [{"vhost": vhost, "name": f"q{number}"} for number in range(count)]


def exchange(name):
    return {"vhost": "/", "name": name, "type": "topic"}


def binding(source, queue, key="k", vhost="/"):
    return {"vhost": vhost, "source": source, "destination": queue, "routing_key": str(key)}


def policy(name, pattern, priority=0):
    terms = {"pattern": pattern, "priority": priority, "definition": {"max-length": 1}}
    return {"vhost": "/", "name": name, **terms}


def count_stored(broker):
    return len(broker.store.packed_definitions)


def test_a_crash_keeps_all_of_an_import_or_none(bench):
    bench.settle()
    before = count_stored(bench.broker)
    bindings = [binding("x", f"q{number}") for number in range(30)]
    imported = bench.start_import(queues=queues(30), exchanges=[exchange("x")], bindings=bindings)
    found = bench.after_crashes(imported, count_stored)
    assert (set(found), found[-1]) == ({before, before + 61}, before + 61)


def test_a_step_of_an_import_that_fails_is_a_bug_and_stores_nothing(bench, monkeypatch):
    def fail(*_):
        raise not_found("a bug")

    bench.settle()
    before = count_stored(bench.broker)
    monkeypatch.setattr(Plan, "_bind", fail)
    bench.start_import(queues=queues(30), bindings=[binding("amq.topic", "q0")])
    with pytest.raises(AssertionError, match="a step of an import has failed"):
        bench.settle()
    assert count_stored(bench.crashed().broker) == before


def test_only_clients_that_name_what_an_import_makes_wait_for_it(bench):
    bench.settle()
    imported = bench.start_import(queues=queues(MANY))
    before = count_stored(bench.broker)
    bench.turn_until(lambda: count_stored(bench.broker) > before)
    same, differing = bench.declare("q149", durable=True), bench.declare("q148")
    assert bench.declare("another").is_ready
    assert not same.is_ready
    bench.settle()
    assert imported.result().problems == []
    assert same.result() is bench.vhost.queues["q149"]
    assert differing.error.code == ReplyCode.PRECONDITION_FAILED


def test_an_imported_exchange_shows_only_with_all_its_bindings(bench):
    bindings = [binding("x", "q0", key) for key in range(MANY)]
    bench.start_import(queues=queues(1), exchanges=[exchange("x")], bindings=bindings)
    bench.turn_until(lambda: "x" in bench.vhost.exchanges)
    assert len(bench.vhost.exchanges["x"].bindings) == MANY


def test_an_imported_queue_shows_only_with_the_permissions_and_exchanges_of_its_import(bench):
    rights = [{"user": "guest", "vhost": "/", "configure": "", "write": "", "read": ""}]
    vhost, bindings = bench.vhost, [binding("x", "q1")]
    bench.start_import(
        permissions=rights, queues=queues(MANY), exchanges=[exchange("x")], bindings=bindings
    )
    bench.turn_until(lambda: vhost.queues or vhost.routing.addressable)
    assert not bench.session().access.allows("read", "q0")
    assert len(vhost.exchanges["x"].bindings) == 1
    assert len(vhost.queues) == len(vhost.routing.addressable) == MANY


def test_a_queue_may_expire_before_its_import_has_ended(bench):
    brief = {"vhost": "/", "name": "brief", "arguments": {"x-expires": 1}}
    imported = bench.start_import(queues=[brief, *queues(MANY)])
    restarted = bench.restarted()
    assert imported.result().problems == []
    assert len(bench.vhost.queues) == len(restarted.broker.vhosts["/"].queues) == MANY


def test_a_queue_that_is_deleted_during_an_import_takes_its_bindings_along(bench):
    bench.define(queues=queues(1))
    queue = bench.vhost.queues["q0"]
    imported = bench.start_import(bindings=[binding("amq.topic", "q0", n) for n in range(MANY)])
    bench.turn_until(lambda: queue.inbound)
    bench.change(partial(check_and_delete, queue, False, False))
    bench.settle()
    assert imported.result().problems == []
    assert bench.restarted().broker.vhosts["/"].exchanges["amq.topic"].bindings == {}


def test_no_queue_is_ever_under_a_policy_that_a_later_one_of_the_import_outranks(bench):
    bench.define(queues=queues(30))
    policies = [policy(f"p{number}", "^q", number) for number in range(30)]
    imported, seen = bench.start_import(policies=policies, queues=queues(60)), set()
    while not imported.is_ready:
        bench.turn()
        seen |= {queue.policy and queue.policy.name for queue in bench.vhost.queues.values()}
    assert seen == {None, "p29"}
    assert {queue.policy.name for queue in bench.vhost.queues.values()} == {"p29"}


@pytest.mark.parametrize("seed", range(10))
def test_policies_that_change_during_a_pass_end_up_in_force(bench, seed):
    draw, vhost = random.Random(seed), bench.vhost
    bench.define(queues=queues(20))
    for number in range(60):
        name = draw.choice("abcde")
        if name in vhost.policies and draw.random() < 0.4:
            vhost.delete_policy(name)
        else:
            pattern = draw.choice(["^q1", "^q", "^q12", "1$", "q", "[2-5]", "^none"])
            vhost.set_policy(Policy(name, pattern, {"max-length": number}, draw.randrange(3)))
        bench.declare(f"q{20 + number}")
        for _ in range(draw.randrange(12)):
            bench.turn()
    bench.settle()
    assert len(vhost.queues) == 80
    for name, queue in vhost.queues.items():
        matches = [each for each in vhost.policies.values() if re.search(each.pattern, name)]
        assert queue.policy == min(matches, key=lambda it: (-it.priority, it.name), default=None)


def test_a_declare_under_many_policies_takes_several_turns(bench):
    bench.define(policies=[policy(f"p{n}", f"[x]{n}", 1) for n in range(50)] + [policy("last", "")])
    declared = bench.declare("queue")
    assert not declared.is_ready
    bench.settle()
    assert declared.result().policy.name == "last"


@pytest.mark.parametrize("kind", ["exchange", "queue"])
def test_a_deletion_with_many_bindings_is_whole_and_spares_a_namesake(bench, kind):
    bindings = [binding("x", "q0", key) for key in range(MANY)]
    bench.define(queues=queues(1), exchanges=[exchange("x")], bindings=bindings)
    session, before = bench.session(), count_stored(bench.broker)
    if kind == "queue":
        deleted = bench.change(partial(check_and_delete, bench.vhost.queues["q0"], False, False))
    else:
        deleted = bench.change(partial(topology.delete_exchange, session, "x", False))
    assert ("x" in bench.vhost.exchanges) != ("q0" in bench.vhost.queues)
    assert set(bench.after_crashes(deleted, count_stored)) == {before, before - MANY - 1}

    bench.define(queues=queues(1), exchanges=[exchange("x")], bindings=bindings)
    bench.change(partial(topology.delete_exchange, session, "x", False))
    flags = True, False, False, NO_ARGUMENTS
    again = bench.change(partial(topology.declare_exchange, session, "x", "topic", *flags))
    again.then(
        lambda _: bench.change(partial(topology.bind, session, "x", "queue", "q0", "0", flags[3]))
    )
    assert len(bench.restarted().broker.vhosts["/"].exchanges["x"].bindings) == 1


def test_a_name_stays_reserved_when_an_earlier_owner_releases_it(bench):
    catalog, earlier, later = bench.broker.catalog, Future(), Future()
    token = catalog.reserve("queue", "/", "q", earlier)
    catalog.reserve("queue", "/", "q", later)
    catalog.release(token, earlier)
    declared = bench.declare("q")
    assert not declared.is_ready
    catalog.release(token, later)
    later.resolve()
    bench.turn_until(lambda: declared.is_ready)


def test_a_virtual_host_goes_at_once_and_whole_and_spares_a_namesake(bench):
    broker, rights = bench.broker, [{"user": "guest", "vhost": "v", **FULL_ACCESS}]
    bench.define(vhosts=[{"name": "v"}], permissions=rights, queues=queues(60, "v"))
    deleted = bench.change(partial(broker.delete_vhost, broker.vhosts["v"]))
    assert "v" not in broker.vhosts
    imported = bench.start_import(vhosts=[{"name": "v"}], queues=queues(1, "v"))

    def count_queues(broker):
        return len(broker.vhosts["v"].queues) if "v" in broker.vhosts else None

    assert set(bench.after_crashes(deleted, count_queues)) - {1} == {60, None}
    restarted = bench.restarted().broker
    assert imported.result().problems == []
    assert count_queues(restarted) == 1
    assert "v" not in restarted.users.by_name["guest"].permissions


def test_many_exclusive_queues_go_over_several_turns(bench):
    session = bench.session()
    session.connect(lambda _: None)
    for number in range(MANY):
        bench.declare(f"q{number}", exclusive=True, session=session)
    disconnected = session.disconnect()
    bench.turn_until(lambda: len(bench.vhost.queues) < MANY)
    assert bench.vhost.queues
    bench.turn_until(lambda: disconnected.is_ready)
    assert bench.vhost.queues == {}


def test_a_user_goes_at_once_and_is_answered_for_once_all_connections_are_closed(bench):
    users = bench.broker.users
    user = users.by_name["guest"]
    for session in [bench.session() for _ in range(MANY)]:
        session.connect(lambda _, session=session: session.disconnect())
    deleted = bench.change(partial(users.delete, user))
    assert users.by_name == {}
    assert user.sessions
    bench.turn_until(lambda: deleted.is_ready)
    assert user.sessions == {}

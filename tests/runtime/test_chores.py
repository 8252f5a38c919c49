"""Long work stops when its time is up, and an atomic chore stays in one batch of the journal."""

import itertools
from functools import partial

import pytest
from storage.simulation.disk import SimulatedDisk

from amqp_server.persistence.journal import MAX_UNSYNCED_BYTES
from amqp_server.persistence.recovery import open_store
from amqp_server.runtime.chores import Chore
from amqp_server.runtime.future import Future
from amqp_server.runtime.scheduler import Scheduler
from amqp_server.wire.errors import not_found


@pytest.fixture
def scheduler():
    """Each look at the clock takes 0.1 ms."""
    scheduler = Scheduler(open_store(SimulatedDisk()), 0)
    scheduler.chores.now_s = partial(next, itertools.count(1, 0.0001))
    return scheduler


def counting(done, total, each=lambda: None):
    for number in range(total):
        each()
        done.append(number)
        yield
    return total


def finish(chores):
    while chores.has_work():
        chores.take_turn(0)


def test_short_work_ends_at_once_and_long_work_over_many_turns(scheduler):
    chores, done = scheduler.chores, []
    assert chores.run(counting([], 3)).result() == 3
    future = chores.run(counting(done, 1000))
    chores.take_turn(0)
    assert 10 < len(done) < 50
    finish(chores)
    assert (future.result(), done) == (1000, list(range(1000)))


def test_a_long_chore_does_not_keep_a_later_one_waiting(scheduler):
    chores = scheduler.chores
    long, short = chores.run(counting([], 10_000)), chores.run(counting([], 30))
    for _ in range(6):
        chores.take_turn(0)
    assert (long.is_ready, short.is_ready) == (False, True)


def test_a_chore_waits_for_a_future_and_passes_on_its_error(scheduler):
    def steps():
        yield awaited
        awaited.result()

    chores, awaited = scheduler.chores, Future()
    future = chores.run(steps())
    assert (future.is_ready, chores.has_work()) == (False, False)
    awaited.fail(error := not_found("no such thing"))
    finish(chores)
    assert future.error is error


def test_only_the_chore_that_loads_a_congested_disk_waits_for_it(scheduler):
    chores, journal = scheduler.chores, scheduler.journal
    record = partial(journal.records.add, [], MAX_UNSYNCED_BYTES // 10)
    storing, other = chores.run(counting([], 20, record)), chores.run(counting([], 1000))
    finish(chores)
    assert (storing.is_ready, other.is_ready) == (False, True)
    while not storing.is_ready:
        journal.cut()
        journal.mark_synced(journal.position())
        finish(chores)
    assert storing.result() == 20


def test_each_atomic_chore_has_one_batch_however_long_it_takes(scheduler):
    chores, journal, batches = scheduler.chores, scheduler.journal, {"first": set(), "next": set()}

    def record(name):
        journal.records.add([], MAX_UNSYNCED_BYTES // 10)
        journal.hurry(journal.position())
        batches[name].add(journal.position())

    futures = [chores.run(counting([], 200, partial(record, name)), True) for name in batches]
    while not all(future.is_ready for future in futures):
        if batch := journal.next_batch():
            journal.mark_synced(batch.number)
        chores.take_turn(0)
    assert batches == {"first": {1}, "next": {2}}


def test_a_chore_that_holds_itself_back_amid_its_step_runs_again_once(scheduler):
    chores, journal, steps = scheduler.chores, scheduler.journal, []

    class Overloading(Chore):
        def step(self):
            steps.append(self)
            if len(steps) == 1:
                journal.records.add([], 2 * MAX_UNSYNCED_BYTES)
                chores.hold_back(self)
            return False

    chores.start(Overloading())
    finish(chores)
    journal.cut()
    journal.mark_synced(journal.position())
    finish(chores)
    assert len(steps) == 2


def test_steps_get_their_turn_between_atomic_chores_that_never_pause(scheduler):
    chores, held_open = scheduler.chores, set()

    def run_another():
        chores.run(counting([], 100), True).when_ready(run_another)

    for _ in range(3):
        run_another()
    look = partial(counting, [], 100, lambda: held_open.add(scheduler.journal.is_held_open))
    future = chores.run_between_atomic(look())
    for _ in range(100):
        chores.take_turn(0)
    assert (future.result(), held_open) == (100, {False})

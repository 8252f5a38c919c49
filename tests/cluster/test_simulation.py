"""The real replication rules in seeded histories. HISTORIES=10000 makes it the long run."""

import os
import types
from collections import Counter
from pathlib import Path

import pytest
from cluster.simulation.history import History
from cluster.simulation.ledger import Broken

from amqp_server.cluster import placement
from amqp_server.cluster.replication import replication

HISTORIES = int(os.environ.get("HISTORIES", 300))


@pytest.mark.timeout(120 + HISTORIES)
def test_no_history_loses_a_confirmed_message_and_each_converges():
    totals = sum((History(seed).run() for seed in range(HISTORIES)), Counter())
    print(HISTORIES, "histories:", dict(totals))
    assert totals["confirms"] > 10 * HISTORIES
    assert totals["leader_changes"] > HISTORIES
    assert totals["survived"] > 0.8 * HISTORIES


def rules_with(old, new):
    """The two modules, with one piece of their source replaced."""
    modules, count = [], 0
    for real in placement, replication:
        name = real.__name__
        source = Path(real.__file__).with_name(f"{name.rpartition('.')[2]}.py").read_text()
        count += source.count(old)
        modules.append(types.ModuleType(name))
        exec(source.replace(old, new), vars(modules[-1]))
    assert count == 1
    return modules


SABOTAGE = {
    "a takeover keeps the epoch": (
        "epoch + 1, disk, in_sync",
        "epoch, disk, in_sync",
        "2 leaders|lost",
    ),
    "a proposed set isn't waited for": ("in_sync, *proposed]", "in_sync]", "lost"),
    "the leader's sync isn't waited for": ("= self._synced if", "= self.index if", "lost|copies"),
    "a mirror joins early": ("and self._held[disk] >= self.committed", "", "lost"),
    "a gap is overlooked": ("is_complete or session.is_gapless", "True", "lost|copies"),
    "a stale copy is promoted": ("complete or restarted", "complete or sorted(live)", "lost"),
    "a restarted copy is preferred": ("complete or restarted", "restarted or complete", "lost"),
    "a restarted leader carries on": ("durable and len(placement.in_sync) == 1", "durable", "lost"),
    "a restored copy takes over": (" and disk not in unfit", "", "lost"),
    "a quorum of one": ("self.min_copies = min_copies", "self.min_copies = 1", "copies"),
    "numbers are reused": ("max(placement.revision, incarnation)", "placement.revision", "reused"),
    "a spare mirror stays": ("(is_lost or is_extra)", "is_lost", "no convergence"),
}


@pytest.mark.parametrize("fault", SABOTAGE)
def test_the_simulation_catches_a_broken_rule(fault):
    old, new, complaint = SABOTAGE[fault]
    rules = rules_with(old, new)
    with pytest.raises(Broken, match=complaint):
        [History(seed, rules=rules).run() for seed in range(1000)]

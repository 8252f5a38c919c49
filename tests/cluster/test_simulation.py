"""The real replication rules in seeded histories. HISTORIES=3000 makes it the long run."""

import os
import re
import types
from collections import Counter
from pathlib import Path

import pytest
from cluster.simulation.history import History
from cluster.simulation.ledger import Broken
from cluster.simulation.node import Node
from cluster.simulation.parts import Disk
from cluster.simulation.world import RULES

HISTORIES = int(os.environ.get("HISTORIES", 300))


@pytest.mark.timeout(120 + HISTORIES)
def test_no_history_loses_a_confirmed_message_and_each_converges():
    totals = sum((History(seed).run() for seed in range(HISTORIES)), Counter())
    print(HISTORIES, "histories:", dict(totals))
    assert totals["confirms"] > 10 * HISTORIES
    assert totals["leader_changes"] > HISTORIES
    assert totals["adoptions"] > HISTORIES
    assert totals["lasting_acks"] > HISTORIES / 2
    assert totals["rebuilds"] > HISTORIES / 20
    assert totals["survived"] > 0.8 * HISTORIES


def is_caught(complaint, rules=RULES):
    """A broken rule can fail other checks too. Those histories are passed over."""
    for seed in range(1000):
        try:
            History(seed, rules=rules).run()
        except Broken as error:
            if re.search(complaint, str(error)):
                return True
    return False


def rules_with(old, new):
    """The modules, with one piece of their source replaced."""
    modules, count = [], 0
    for real in RULES:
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
    "a spare is discarded without comparing": (
        "self.placement.epoch, self._seen()]",
        "self.placement.epoch, [[0, 1 << 62]]]",
        "never delivered",
    ),
    "a hung leader waits for itself": (" and not around.is_hung", "", "waits for a hung disk"),
    "a hung disk is wanted": ("each.disk_state != HUNG]", "True]", "hung disk"),
}


@pytest.mark.parametrize("fault", SABOTAGE)
def test_the_simulation_catches_a_broken_rule(fault):
    old, new, complaint = SABOTAGE[fault]
    assert is_caught(complaint, rules_with(old, new))


def save_ahead(disk):
    """It counts the next few messages as seen already."""
    disk.write(spans=[[first, end + 8] for first, end in disk.seen.spans()])


# These rules are in modules that work on real stores, so the simulation has models of them.
MODEL_SABOTAGE = {
    "a mirror is trimmed without evidence": (
        (Disk, "has_settled", lambda disk, seq: seq not in disk.copy),
        "never delivered",
    ),
    "nothing is offered": ((Node, "begin_offer", lambda *_: False), "never delivered"),
    "what was seen is saved ahead of the fact": (
        (Disk, "save_seen", save_ahead),
        "never delivered",
    ),
    "what was seen is never saved": ((Disk, "save_seen", lambda _: None), "came back"),
}


@pytest.mark.parametrize("fault", MODEL_SABOTAGE)
def test_the_simulation_catches_a_copy_that_breaks_a_rule(fault, monkeypatch):
    patch, complaint = MODEL_SABOTAGE[fault]
    monkeypatch.setattr(*patch)
    assert is_caught(complaint)

"""The shipped cluster in seeded histories. HISTORIES=500 makes it the long run."""

import logging
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from cluster.simulation.history import History
from cluster.simulation.ledger import Broken
from cluster.simulation.sabotage import SABOTAGES, sabotaged
from cluster.test_failure_scripts import SCRIPTS

import amqp_server
from amqp_server.server.node import IS_COMPILED

HISTORIES = int(os.environ.get("HISTORIES", 80))
# Random histories soon run into these. Most of the others need a rarer order of events.
COMMON_SABOTAGES = {
    "a stale copy is promoted": "has lost",
    "a takeover flags nothing": "without its flag",
    "a confirm doesn't wait for mirrors": "lost",
    "a mirror answers before its sync": "a power loss would",
    "a broken link confirms": "lost|never delivered",
    "removals aren't mirrored": "came back|no convergence",
}

needs_source = pytest.mark.skipif(IS_COMPILED, reason="it is run on a copy of the source instead")


@pytest.fixture(autouse=True)
def _quiet_nodes(caplog):
    caplog.set_level(logging.CRITICAL, "amqp_server")


@pytest.mark.timeout(120 + 3 * HISTORIES)
def test_no_history_loses_a_confirmed_message_and_each_converges():
    totals = sum((History(seed).run() for seed in range(HISTORIES)), Counter())
    print(HISTORIES, "histories:", dict(totals))
    assert totals["confirms"] > 10 * HISTORIES
    assert totals["deliveries"] > 10 * HISTORIES
    assert totals["leader_changes"] > HISTORIES
    assert totals["damaged_pages"] > HISTORIES / 40
    assert totals["rebuilt"] > HISTORIES / 40
    assert totals["survived"] > 0.8 * HISTORIES


def test_a_seed_decides_all_of_a_history():
    histories = History(3), History(3)
    assert histories[0].run() == histories[1].run()
    assert histories[0].world.etcd.history == histories[1].world.etcd.history


@needs_source
@pytest.mark.parametrize("fault", SABOTAGES)
def test_a_script_catches_a_broken_rule(fault):
    *edit, words = SABOTAGES[fault]
    [script] = [script for name, script in SCRIPTS.items() if words in name]
    with sabotaged(*edit), pytest.raises(AssertionError):
        script()


def run_histories(count):
    for seed in range(count):
        History(seed).run()


@needs_source
@pytest.mark.parametrize("fault", COMMON_SABOTAGES)
def test_a_history_catches_a_broken_rule(fault):
    with sabotaged(*SABOTAGES[fault][:3]), pytest.raises(Broken, match=COMMON_SABOTAGES[fault]):
        run_histories(100)


@pytest.mark.skipif(not IS_COMPILED, reason="the source can be edited where it is")
def test_broken_rules_are_caught_on_a_copy_of_the_source(tmp_path):
    binaries = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(amqp_server.__file__).parent, tmp_path / "amqp_server", ignore=binaries)
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    command = [sys.executable, "-P", "-m", "pytest", "-q", __file__, "-k", "catches_a_broken_rule"]
    run = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert f"{len(SABOTAGES) + len(COMMON_SABOTAGES)} passed" in run.stdout, run.stdout

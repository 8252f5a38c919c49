"""Kill, pause and cut off real nodes under confirmed load, and then count the messages.

    unshare --net python -m cluster.chaos.rounds FOLDER ROUNDS SEED

A round harms the leader of some queue. Most last until others have taken over, and the rest end at
a random moment. The next begins once every queue has all its copies and confirms on every node.
"""

import itertools
import signal
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from random import Random

from cluster.chaos.load import Client, Ledger
from cluster.chaos.network import Machine, start_hub

from support.api import Api
from support.waiting import wait_until

COPIES = {"two-persistent": 2, "all-transient": 3, "quorum": 3}
FAULTS = [
    "kill",
    "pause",
    "cut from both",
    "refuses its peers",  # as a firewall can, so that it seems dead
    "cut from peers",
    "cut from etcd",
    "cut from one peer",
    "refuses one peer",
]
_PATIENCE_S = 120


class Rounds:
    def __init__(self, nodes, seed):
        self.nodes, self.random, self.ledger = nodes, Random(seed), Ledger()
        self.api = Api(nodes[0].http_url)
        self.failovers_s = defaultdict(list)
        self.clients = [Client(node, list(COPIES), self.ledger) for node in nodes]

    def start(self):
        policies = {"two": {"ha-mode": "exactly", "ha-params": 2}, "all": {"ha-mode": "all"}}
        for name, definition in policies.items():
            self.api.put("policies", "/", name, pattern=f"^{name}", definition=definition)
        for queue in COPIES:
            arguments = {"x-queue-type": "quorum"} if queue == "quorum" else {}
            self.api.put("queues", "/", queue, durable=True, arguments=arguments)
        for client in self.clients:
            client.start()

    def _until(self, condition):
        return wait_until(lambda: time.sleep(0.1) or condition(), _PATIENCE_S)

    def settle(self):
        """Return each queue's leader."""
        since_s = time.monotonic()
        pairs = list(itertools.product(self.nodes, COPIES))
        self._until(lambda: all(self.ledger.first_confirm_s(*pair, since_s) for pair in pairs))
        return self._until(self._leaders_if_whole)

    def _leaders_if_whole(self):
        queues = self.api.get("queues")
        copies = {each["name"]: 1 + len(each["synchronised_slave_nodes"]) for each in queues}
        return copies == COPIES and {each["name"]: each["node"] for each in queues}

    def play(self, fault, is_brief):
        leaders = self.settle()
        name = self.random.choice(list(leaders.values()))
        [victim] = [node for node in self.nodes if node.name == name]
        others = [node for node in self.nodes if node is not victim]
        began_s = time.monotonic()
        heal = self._harm(fault, victim, others)
        if is_brief:
            time.sleep(self.random.uniform(0, 4))
        elif fault in FAULTS[:4]:
            led = [queue for queue, leader in leaders.items() if leader == name]
            self._time_failover(fault, victim, led, began_s, time.monotonic())
        else:
            time.sleep(self.random.uniform(4, 8))
        heal()
        print(f"{fault}: {name} for {time.monotonic() - began_s:.1f} s, of {leaders}", flush=True)

    def _harm(self, fault, victim, others):
        """Return what ends it."""
        if fault == "kill":
            victim.kill()
            return victim.start
        if fault == "pause":
            victim.process.send_signal(signal.SIGSTOP)
            return lambda: victim.process.send_signal(signal.SIGCONT)
        peers = {"cut from etcd": [], "cut from one peer": [self.random.choice(others)]}
        peers["refuses one peer"] = peers["cut from one peer"]
        has_no_etcd = fault in ("cut from both", "cut from etcd")
        victim.cut_off(peers.get(fault, others), has_no_etcd, refuses="refuses" in fault)
        return victim.cut_off

    def _time_failover(self, fault, victim, queues, began_s, harmed_s):
        """From the fault to the first confirm of a later publish, on the slower survivor."""
        others = [node for node in self.nodes if node is not victim]

        def first_confirms_s(nodes, queue):
            times_s = [self.ledger.first_confirm_s(node, queue, harmed_s) for node in nodes]
            return times_s if all(times_s) else []

        def has_outcome(queue):
            # A leader that only seems dead drops its mirrors, unless one of them is quicker.
            may_go_on = fault == "refuses its peers" and queue != "quorum"
            goes_on = may_go_on and first_confirms_s([victim], queue)
            return goes_on or first_confirms_s(others, queue)

        for queue in queues:
            self._until(partial(has_outcome, queue))
            if times_s := first_confirms_s(others, queue):
                self.failovers_s[fault].append(max(times_s) - began_s)

    def drain(self):
        self.settle()
        for client in self.clients:
            client.is_draining = True
        with suppress(AssertionError):  # the report says what is missing
            self._until(lambda: all(each.get("messages") == 0 for each in self.api.get("queues")))
            wait_until(lambda: not self.ledger.outstanding())

    def report(self):
        """Return whether all is well."""
        ledger, faults = self.ledger, self.ledger.faults()
        faults["tracebacks"] = [node.log.encode() for node in self.nodes if "Traceback" in node.log]
        totals = len(ledger.sent), len(ledger.confirmed), len(ledger.deliveries)
        print("{} published, {} confirmed, {} deliveries".format(*totals))
        for fault, times_s in self.failovers_s.items():
            figures = f"median {statistics.median(times_s):.2f} s, at most {max(times_s):.2f} s"
            print(f"failover after {fault}: {figures}, of {len(times_s)}")
        for kind, found in faults.items():
            print(
                f"{kind}: {len(found)}", *[each.strip().decode() for each in found[:10]], sep="\n"
            )
        return not any(faults.values())


def main(folder, count, seed):
    with ExitStack() as stack:
        etcd = start_hub(folder)
        stack.callback(etcd.kill)
        nodes = [stack.enter_context(closing(Machine(folder, n, etcd))) for n in (1, 2, 3)]
        with ThreadPoolExecutor() as pool:
            list(pool.map(Machine.start, nodes))
        rounds = Rounds(nodes, seed)
        rounds.start()
        for number in range(count):
            lap, at = divmod(number, len(FAULTS))
            rounds.play(FAULTS[at], is_brief=lap % 3 == 2)
        rounds.drain()
        return rounds.report()


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])))

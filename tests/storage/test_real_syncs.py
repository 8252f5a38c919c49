"""Promise 1 for a real process: cut the power after each of its system calls.

The simulation swaps the real files for its own, so only this can see them go unsynced.
"""

import signal
import sys
import time
from random import Random

import pytest
from storage.simulation.ledger import Broken, require
from storage.simulation.node import recover
from storage.simulation.run import drain
from storage.system_calls import NO_DATA, Replica, Trace

from amqp_server.persistence.errors import StorageError
from support import operating
from support.amqp import publish
from support.process import BrokerProcess
from support.waiting import wait_until

ACK = b"\x01\x00\x01\x00\x00\x00\x0d\x00\x3c\x00\x50"  # how a confirm's frame starts
OUTCOMES = 8  # of each power cut


def run_workload(broker, trace):
    """Return the bodies, which were confirmed one by one in that order."""
    bodies = []

    def send(*sizes):
        for size_bytes in sizes:
            bodies.append(b"%d" % len(bodies) + Random(len(bodies)).randbytes(size_bytes))
            publish(channel, "orders", bodies[-1], delivery_mode=2)

    for ending in signal.SIGTERM, signal.SIGKILL, signal.SIGTERM:
        channel = operating.connect(broker.start())
        channel.queue_declare("orders", durable=True)
        send(10, 3000, 10)
        if ending == signal.SIGKILL:
            (journal,) = broker.data_dir.glob("journal-*")
            send(1_100_000)  # enough for a checkpoint, once the broker is idle
            wait_until(lambda journal=journal: not journal.exists())
            send(10, 10)
        channel.connection.close()
        broker.stop(ending)
        trace.wait_for_end()
    return bodies


def require_all(bodies, disk):
    try:
        found = drain(recover(disk, int(time.time() * 1000))).get("orders", [])
    except StorageError as error:
        raise Broken(str(error)) from error
    require([each.body for each in found[: len(bodies)]] == bodies, "lost a confirmed message")


def prove(broker):
    broker.data_dir = broker.data_dir.resolve()
    trace, replica, random = Trace(broker), Replica(broker.data_dir), Random(0)
    try:
        bodies = run_workload(broker, trace)
    finally:
        if broker.process:
            broker.kill()
    confirmed = cuts = 0
    for call in trace.calls():
        confirms = b"".join(call.strings).count(ACK) if call.name == "send" else 0
        confirmed += confirms
        if confirms or replica.apply(call):
            cuts += 1
            for _ in range(OUTCOMES):
                require_all(bodies[:confirmed], replica.after_power_loss(random))
    real = {p.name: p.read_bytes() for p in broker.data_dir.iterdir() if p.name not in NO_DATA}
    assert (confirmed, replica.disk.contents()) == (len(bodies), real), "the trace lacks calls"
    print(f"{cuts} power cuts, {OUTCOMES} outcomes each")


def test_a_real_broker_has_synced_all_that_it_confirms(tmp_path):
    prove(BrokerProcess(tmp_path))


SABOTAGE = {
    "no directory sync": "disk.Directory.sync = lambda self: None",
    "no file sync": "disk._LocalFile.sync = lambda self: None",
    "no page sync": "checkpoint.sync_file = lambda disk, name: None",
    "no sync of a new directory": "disk._make_directory = lambda path: path.mkdir(exist_ok=True)",
}


@pytest.mark.parametrize("fault", SABOTAGE)
def test_the_trace_catches_a_broker_with(fault, tmp_path):
    program = f"from amqp_server.persistence import checkpoint, disk; {SABOTAGE[fault]}"
    broker = BrokerProcess(tmp_path)
    broker.command = [sys.executable, "-P", "-c", f"{program}; import amqp_server.__main__"]
    with pytest.raises(Broken, match=r"lost|damaged"):
        prove(broker)

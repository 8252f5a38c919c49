"""etcd needs no backup: when it is older or empty, the nodes rebuild it from their directories."""

import json
import shutil

import pytest
from pika.adapters.utils.connection_workflow import AMQPConnectorException
from pika.exceptions import AMQPConnectionError

from support.amqp import QUORUM, drain_bodies, get, publish
from support.api import Api
from support.operating import (
    alarm,
    connect,
    eventually,
    gather,
    run,
    wait_for_log,
    wait_for_nodes,
    wait_until_ready,
)

KINDS = "users", "vhosts", "permissions", "policies", "exchanges", "queues", "bindings"


class History:
    """A cluster at work, with a snapshot of etcd from halfway. `held` is each queue's messages."""

    def __init__(self, three):
        self.three, self.held = three, {}
        (n1, n2, n3), api = three.nodes, three.api()
        api.put("users", "dismissed", password="password", tags="administrator")
        self.declare("mirrored", n1, "all")
        self.declare("quorum", n1, arguments=QUORUM)
        self.declare("deleted", n1, "all")
        self.publish(n1)
        three.etcd.save_snapshot()

        api.delete("users", "dismissed")
        api.put("users", "hired", password="password", tags="administrator")
        api.put("permissions", "/", "hired", configure="^a", write="^b", read="^c")
        api.delete("queues", "/", "deleted")
        del self.held["deleted"]
        self.declare("newer", n2)
        self.declare("newer-mirrored", n3, "nodes", ["n2", "n3"])
        channel = connect(n2)
        channel.exchange_declare("news", "topic", durable=True)
        channel.queue_bind("newer", "news", "a.#")
        assert get(channel, "mirrored", auto_ack=True).body == self.held["mirrored"].pop(0)
        self.publish(n2)
        self.definitions = self._read_definitions()

    def declare(self, name, *how, **options):
        self.held[self.three.declare(*how, name=name, **options)] = []

    def publish(self, node):
        channel = connect(node)
        for queue, held in self.held.items():
            for _ in range(5):
                held.append(b"%d" % (int(held[-1]) + 1 if held else 0))
                publish(channel, queue, held[-1], delivery_mode=2)

    def stop_in_turn(self):
        """This leaves n1, which led at the time of the snapshot, with stale copies."""
        n1, n2, n3 = self.three.nodes
        n1.stop()
        self.publish(n2)
        n3.stop()
        n2.stop()

    def _read_definitions(self):
        found = self.three.api().get("definitions")
        return {kind: sorted(json.dumps(x, sort_keys=True) for x in found[kind]) for kind in KINDS}

    def check(self):
        eventually(self._read_definitions, self.definitions)
        for queue in self.held:
            self.three.wait_for(queue, lambda it: it["state"] == "running")
        channel = connect(self.three.nodes[0])
        assert {queue: drain_bodies(channel, queue) for queue in self.held} == self.held


def as_user(name, node):
    return node.http_url.replace("guest:guest", f"{name}:password")


def wait_for_rebuilding(*nodes):
    for node in nodes:
        wait_for_log(node, "rebuilt")
    wait_until_ready(*nodes)
    for node in nodes:
        eventually(lambda node=node: alarm(node.http_url), "")


@pytest.mark.parametrize("loss", ["restore", "wipe"])
def test_stopped_nodes_wait_for_each_other_and_then_rebuild_etcd(own_three, loss):
    (n1, n2, n3), history = own_three.nodes, History(own_three)
    history.stop_in_turn()
    getattr(own_three.etcd, loss)()

    n1.options += ["--cluster-name", "other"]
    n1.launch()
    with pytest.raises(RuntimeError, match=r"(?s)exited with 1.*another cluster"):
        wait_until_ready(n1)
    del n1.options[-2:]

    n1.launch()
    wait_for_log(n1, "etcd has lost")
    wait_for_log(n1, "waiting for", "n2", "n3")
    eventually(lambda: "etcd has lost" in (alarm(as_user("hired", n1)) or ""), True)
    assert Api(as_user("dismissed", n1)).request("GET", "whoami").status_code == 401
    n2.launch()
    wait_for_log(n2, "waiting for", "n3")
    with pytest.raises((AMQPConnectionError, AMQPConnectorException)):
        connect(n1, stack_timeout=1)
    assert (n1.is_ready(), n2.is_ready()) == (False, False)

    n3.launch()
    wait_for_rebuilding(n1, n2, n3)
    history.check()


def test_a_member_that_never_returns_can_be_forgotten_while_the_others_wait(own_three):
    (n1, n2, n3), history = own_three.nodes, History(own_three)
    history.stop_in_turn()
    own_three.etcd.wipe()
    shutil.rmtree(n3.data_dir)
    for node in n1, n2:
        node.launch()
    for node in n1, n2:
        wait_for_log(node, "waiting for", "n3")
    eventually(lambda: bool(alarm(n1.http_url)), True)
    run("cluster", "forget", "n3", "--url", as_user("hired", n1))
    wait_for_rebuilding(n1, n2)
    wait_for_nodes(own_three.api(), n1=True, n2=True)
    history.check()


@pytest.mark.parametrize("loss", ["restore", "wipe"])
def test_running_nodes_rebuild_etcd_and_keep_their_clients(own_three, loss):
    (n1, n2, n3), history = own_three.nodes, History(own_three)
    client = connect(n1)
    exclusive = client.queue_declare("", exclusive=True).method.queue
    transient = own_three.declare(n3, durable=False)
    for queue in exclusive, transient:
        publish(client, queue, b"before")

    getattr(own_three.etcd, loss)()
    for node in own_three.nodes:
        wait_for_log(node, "etcd has lost")
    wait_for_rebuilding(n1, n2, n3)
    for queue in exclusive, transient:
        publish(connect(n2), queue, b"after")
        assert drain_bodies(client, queue) == [b"before", b"after"]
    client.queue_delete(transient)

    history.publish(n3)  # what is confirmed from now on is as safe as ever
    own_three.crash_all()
    own_three.mend()
    history.check()


def test_a_node_that_cannot_know_of_a_restore_has_its_history_merged_with_the_others(own_three):
    n1, n2, n3 = own_three.nodes
    shared = own_three.declare(n1, "all")
    publish(connect(n1), shared, b"common", delivery_mode=2)
    with own_three.keeping_lease("n1"), own_three.pausing(n1):
        own_three.etcd.save_snapshot()
        n1.kill()

    def work_on(node, body):
        own_three.wait_for(shared, lambda it: it["state"] == "running" and "messages" in it)
        channel = connect(node)
        channel.queue_declare("namesake", durable=True)
        for queue in shared, "namesake":
            publish(channel, queue, body + b" 1", body + b" 2", delivery_mode=2)

    own_three.holders(shared, 2)
    work_on(n2, b"lost")
    n3.stop()
    n2.stop()
    own_three.etcd.restore()
    own_three.expire_leases("n2", "n3")
    n1.start()
    work_on(n1, b"unaware")

    for node in n2, n3:
        node.launch()
    wait_until_ready(n2, n3)
    own_three.holders(shared, 3)
    own_three.holders("namesake", 1)
    both = [b"lost 1", b"lost 2", b"unaware 1", b"unaware 2"]
    gather(n3, shared, [b"common", *both])
    gather(n3, "namesake", both)

"""Running a cluster: the `cluster` commands, stopping a node, and what an operator is shown."""

import json
import os
import re
import signal
import subprocess
from contextlib import closing

import psutil
import pytest

from support.amqp import drain_bodies, publish
from support.api import Api
from support.cluster import Cluster, require
from support.operating import connect, eventually, mirror, run, wait_for_nodes, wait_for_queue
from support.process import COMMAND
from support.tmux import Tmux

TO_ALONE = {"routing_key": "alone", "payload": "", "payload_encoding": "string"}


@pytest.fixture
def cluster(tmp_path):
    """n1 leads `alone` and `mirrored`, which hold a message each. `api` is n2's."""
    with closing(Cluster(tmp_path)) as cluster:
        first, second = cluster.start(2)
        cluster.api = Api(second.http_url)
        cluster.command = lambda *words, **how: run(
            "cluster", *words, "--url", second.http_url, **how
        )
        mirror(cluster.api, "^mirrored")
        channel = connect(first)
        for queue in "alone", "mirrored":
            channel.queue_declare(queue, durable=True)
            publish(channel, queue, b"hello", delivery_mode=2)
        channel.connection.close()
        wait_for_queue(cluster.api, "mirrored", node="n1", synchronised_slave_nodes=["n2"])
        yield cluster


def health(node, check):
    return Api(node.http_url).request("GET", "health", "checks", check).status_code


def test_draining_hands_over_what_has_a_mirror_and_names_the_rest(cluster):
    first, second = cluster.nodes
    assert cluster.command("drain", "n1", code=1).splitlines() == [
        "These have too few copies elsewhere, and would stop:",
        "  queue 'alone' in vhost '/'",
        "Error: node 'n1' is drained, but stopping it would stop 1 queue",
    ]
    wait_for_queue(cluster.api, "mirrored", node="n2", messages=1, synchronised_slave_nodes=["n1"])
    assert re.search(r"^n1 +drained .*^n2 +running ", cluster.command("status"), re.M | re.S)
    assert (health(first, "is-in-service"), health(second, "is-in-service")) == (503, 200)
    cluster.command("drain", "n1", "--undo")
    assert health(first, "is-in-service") == 200
    assert "no node 'n9'" in cluster.command("drain", "n9", code=5)


def test_a_stopped_node_hands_over_and_can_be_forgotten(cluster):
    (first, second), api = cluster.nodes, cluster.api
    assert "node 'n1' is running" in cluster.command("forget", "n1", code=1)
    assert health(second, "node-is-mirror-sync-critical") == 200
    channel, sent = connect(second), [b"hello"]
    first.process.send_signal(signal.SIGTERM)
    while first.process.poll() is None:  # a failover would nack one of these
        sent.append(b"%d" % len(sent))
        publish(channel, "mirrored", sent[-1])
    assert first.process.returncode == 0
    wait_for_nodes(api, n1=False, n2=True)
    wait_for_queue(api, "mirrored", node="n2", slave_nodes=[], copies_missing=1)
    assert health(second, "node-is-mirror-sync-critical") == 503
    reason = "its node n1 is away, and no other has all its messages"
    wait_for_queue(api, "alone", node="n1", state="down", reason=reason, messages=None)
    assert api.get("overview")["cluster"] == {"queues_down": 1, "queues_short_of_copies": 1}
    assert reason in cluster.command("status", code=7)
    assert reason in api.request("GET", "queues", "/", "alone", "peek").json()["reason"]
    publishing = api.request("POST", "exchanges", "/", "amq.default", "publish", body=TO_ALONE)
    assert publishing.status_code == 503
    assert "is down" in api.post("queues", "/", "mirrored", "move", to="alone").json()["stopped"]

    person, terminal = os.openpty()
    os.write(person, b"n\n")
    question = cluster.command("forget", "n1", code=1, stdin=terminal)
    os.close(person)
    os.close(terminal)
    assert "  queue 'alone' in vhost '/'\nForget node 'n1'?" in question
    wait_for_nodes(api, n1=False, n2=True)

    assert "Forgot node 'n1', and deleted 1 queue." in cluster.command("forget", "n1")
    status = json.loads(cluster.command("status", "--json"))
    assert ([node["name"] for node in status["nodes"]], status["queues_in_trouble"]) == (["n2"], [])
    assert drain_bodies(channel, "mirrored") == sent
    with pytest.raises(RuntimeError, match="the cluster has forgotten this node"):
        first.start()


def test_without_etcd_messages_can_be_worked_on_and_definitions_cannot(cluster):
    api = cluster.api
    cluster.etcd.kill()
    eventually(lambda: [bool(node.get("etcd_trouble")) for node in api.get("nodes")], [True, True])
    api.post("exchanges", "/", "amq.default", "publish", **TO_ALONE)
    assert api.post("queues", "/", "alone", "move", to="mirrored").json()["moved"] == {
        "mirrored": 2
    }
    api.delete("queues", "/", "mirrored", "contents")
    wait_for_queue(api, "mirrored", messages=0)
    refused = api.request("PUT", "queues", "/", "new", body={})
    assert refused.status_code == 503
    assert "etcd" in refused.json()["reason"]


def test_the_monitor_shows_leaders_mirrors_and_a_node_that_has_frozen(cluster):
    require("tmux")
    first, second = cluster.nodes
    with closing(Tmux([*COMMAND, "monitor", second.http_url], 120, 36)) as terminal:
        terminal.wait_for("● n1  ● n2", r"mirrored +n1 \+1 ")
        first.process.send_signal(signal.SIGSTOP)
        terminal.wait_for(
            "○ n1 down  ● n2",
            r"mirrored +n2 \+0 ",
            "alone +n1 down",
            "alone is down: its node n1 is away",
            "mirrored has 1 of 2 copies",
        )


def test_cluster_dev_outlives_a_node_and_leaves_nothing_behind(tmp_path):
    require("etcd")
    command = [*COMMAND, "cluster", "dev", "--nodes", "2", "--port", "0", "--http-port", "0"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as dev:
        try:
            banner = "".join(dev.stdout.readline() for _ in range(5))
            assert banner.endswith("Ready. Ctrl-C stops them all.\n")
            etcd, first, second = map(int, re.findall(r"pid (\d+)", banner))
            address = re.search(r"n2 .* http://(\S+)", banner)[1]
            wait_for_nodes(Api(f"http://guest:guest@{address}"), n1=True, n2=True)
            os.kill(first, signal.SIGKILL)
            assert dev.stdout.readline().startswith(
                "n1 has stopped. To start it: amqp-server serve"
            )
        finally:
            dev.send_signal(signal.SIGINT)
    assert dev.returncode == 0
    assert not any(map(psutil.pid_exists, (etcd, second)))
    assert list(tmp_path.iterdir()) == []


def test_cluster_dev_says_when_etcd_is_missing(tmp_path):
    output = run("cluster", "dev", code=1, env=os.environ | {"PATH": str(tmp_path)})
    assert output.startswith("Error: etcd is not installed; try `apt install etcd-server`")


def test_a_single_node_says_so_and_loads_nothing_of_the_cluster(start_broker):
    broker = start_broker(env={"PYTHONPROFILEIMPORTTIME": "1"})
    for words in ["status"], ["drain", "n1"], ["forget", "n1"]:
        assert "cluster" in run("cluster", *words, "--url", broker.http_url, code=1)
    assert "amqp_server.management.api.leaders" in broker.log
    assert "amqp_server.cluster" not in broker.log

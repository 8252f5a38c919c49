"""What a node can't do safely it refuses, with the reason, and harms no other node."""

import base64
import re
import shutil
from contextlib import closing

import msgpack
import pytest

from support.amqp import drain_bodies, publish
from support.api import Api
from support.cluster import Cluster
from support.operating import (
    alarm,
    connect,
    eventually,
    run,
    wait_for_log,
    wait_for_nodes,
    wait_until_ready,
)


@pytest.fixture
def cluster(tmp_path):
    with closing(Cluster(tmp_path)) as cluster:
        yield cluster


def encoded(data):
    return base64.b64encode(data).decode()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.glob("*") if "lock" not in path.name.lower()}


def test_forgetting_a_running_node_does_not_forget_an_earlier_one_of_its_name(cluster):
    n1, n2 = cluster.start(2)
    connect(n1).queue_declare("on the old disk", durable=True)
    n1.stop()
    shutil.rmtree(n1.data_dir)
    n1.start()
    refusal = run("cluster", "forget", "n1", "--url", n2.http_url, code=1)
    assert "node 'n1' is running" in refusal
    [earlier] = re.findall(r"n1~\w+", refusal)
    assert len(Api(n2.http_url).get("queues")) == 1

    n1.stop()
    wait_for_nodes(Api(n2.http_url), **{"n1": False, earlier: False, "n2": True})
    assert "deleted 0 queues" in run("cluster", "forget", "n1", "--url", n2.http_url)
    assert "deleted 1 queue" in run("cluster", "forget", earlier, "--url", n2.http_url)


def test_running_nodes_outlast_a_cluster_that_is_founded_in_their_emptied_etcd(own_three):
    running, queue = list(own_three.nodes), own_three.declare(own_three.nodes[0], "all")
    with own_three.pausing(*running):
        own_three.etcd.wipe()
        founder = own_three.add().start()
    for node in running:
        wait_for_log(node, "another cluster", "erases")
    assert "another cluster" in alarm(running[0].http_url)
    publish(connect(running[1]), queue, b"meanwhile", delivery_mode=2)

    founder.stop()
    own_three.etcd.wipe()
    for node in running:
        wait_for_log(node, "have been rebuilt")
    assert drain_bodies(connect(running[2]), queue) == [b"meanwhile"]


def test_a_node_that_must_exit_gives_the_reason_even_if_a_link_breaks_meanwhile(cluster):
    n1, n2 = cluster.start(2)
    _client = connect(n1)  # it doesn't answer the close, so n1 takes a second to stop
    folder = b"/amqp-server/default/members"
    found = cluster.etcd.call("kv/range", key=encoded(folder), range_end=encoded(folder + b"0"))
    [entry] = [
        it for it in found["kvs"] if msgpack.unpackb(base64.b64decode(it["value"]))[1] == "n1"
    ]
    cluster.etcd.call("kv/put", key=entry["key"], value=entry["value"])  # as a copy of it would
    wait_for_log(n1, "doesn't know this run")
    n2.kill()
    assert n1.process.wait(60) == 1
    assert "a copy of it has started" in n1.log


def test_a_stamp_that_cannot_be_read_stops_a_start_and_is_not_taken_for_damage(cluster):
    [node] = cluster.start(1)
    node.stop()
    [stamp] = node.data_dir.glob("*[sS][tT][aA][mM][pP]*")
    kept = stamp.rename(cluster.folder / "stamp")
    stamp.mkdir()
    with pytest.raises(RuntimeError, match=r"(?s)exited with 1.*cannot read.*Is a directory"):
        node.start()
    stamp.rmdir()
    kept.rename(stamp)
    assert "may lack messages" not in node.start().log


def test_a_node_that_waits_for_a_rebuild_says_so_in_place_of_listing_or_changing(cluster):
    n1, n2 = cluster.start(2)
    connect(n2).queue_declare("alone", durable=True)
    for node in n1, n2:
        node.stop()
    cluster.etcd.wipe()
    n1.launch()
    eventually(lambda: "waiting for n2" in (alarm(n1.http_url) or ""), True)
    api = Api(n1.http_url)
    for answer in api.request("GET", "queues"), api.request("PUT", "queues", "/", "q", body={}):
        assert (answer.status_code, "waiting for n2" in answer.json()["reason"]) == (503, True)
    status = run("cluster", "status", "--url", n1.http_url, code=7)
    assert re.search(r"^n1 +running .*^n2 +down", status, re.M | re.S)
    assert "0 queues" not in run("status", "--url", n1.http_url, code=7)

    shutil.rmtree(n2.data_dir)
    n2.launch()
    wait_for_log(n1, "waiting for n2~")
    [earlier] = re.findall(r"n2~\w+", run("cluster", "forget", "n2", "--url", n1.http_url, code=1))
    run("cluster", "forget", earlier, "--url", n1.http_url)
    wait_until_ready(n1, n2)
    eventually(lambda: "or delete" in api.get("queues", "/", "alone").get("reason", ""), True)


def test_a_node_writes_nothing_while_one_of_the_first_release_runs(cluster):
    node, etcd = cluster.add(), cluster.etcd
    joining, node.options = node.options, []
    node.start().stop()
    node.options = joining
    lease = etcd.call("lease/grant", TTL=600)["ID"]
    record = msgpack.packb(["0123456789abcdef", "old", 2, "127.0.0.1", 1, False, 0])
    key = encoded(b"/amqp-server/default/live/0123456789abcdef")
    revision = etcd.call("kv/put", key=key, value=encoded(record), lease=lease)["header"][
        "revision"
    ]
    files = files_in(node.data_dir)

    with pytest.raises(RuntimeError, match=r"(?s)exited with 1.*0\.1\.0.*old"):
        node.start()
    assert etcd.call("kv/range", key=key)["header"]["revision"] == revision
    assert files_in(node.data_dir) == files
    etcd.call("lease/revoke", ID=lease)
    node.start()


def test_a_copy_of_a_running_nodes_directory_is_refused(own_three):
    n1 = own_three.nodes[0]
    twin = own_three.add(name="n1")
    run("data", "backup", "--data-dir", n1.data_dir, twin.data_dir)
    with pytest.raises(RuntimeError, match="on a copy of this data directory"):
        twin.start()
    assert own_three.holders(own_three.declare(n1), 1) == [n1]

"""Who may join a cluster, and what becomes of the data that it brings."""

import json
import shutil
import signal
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import pika
import pytest
import trustme

from support.amqp import drain_bodies, get, publish
from support.api import Api
from support.cluster import SECRET, Cluster, require
from support.operating import (
    PATIENCE_S,
    connect,
    eventually,
    mirror,
    run,
    wait_for_nodes,
    wait_for_queue,
)
from support.ports import reserved_ports
from support.process import BrokerProcess
from support.waiting import wait_until

HOUR_MS = 3_600_000


@pytest.fixture
def cluster(tmp_path):
    with closing(Cluster(tmp_path)) as cluster:
        yield cluster


@pytest.fixture
def as_single():
    """Run a node's data directory without the cluster."""
    started = []

    def start(node):
        started.append(BrokerProcess(node.data_dir.parent))
        return started[-1].start()

    yield start
    for broker in started:
        broker.kill()


def fill(node, queue, *bodies, **arguments):
    channel = connect(node)
    channel.queue_declare(queue, durable=True, arguments=arguments)
    publish(channel, queue, *bodies, delivery_mode=2)
    return channel


def refusal(node):
    with pytest.raises(RuntimeError, match="exited with 1"):
        node.start()
    return node.log.splitlines()[-1]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_node_founds_a_cluster_with_all_that_it_has(cluster, as_single):
    founder = cluster.add()
    single = as_single(founder)
    Api(single.http_url).put("users", "ann", password="password", tags="administrator")
    Api(single.http_url).put("permissions", "/", "ann", configure=".*", write=".*", read=".*")
    channel = fill(single, "orders", b"1", b"2")
    arguments = {"x-delayed-type": "fanout"}
    channel.exchange_declare("later", "x-delayed-message", durable=True, arguments=arguments)
    channel.queue_bind("orders", "later")
    publish(channel, "", b"3", exchange="later", delivery_mode=2, headers={"x-delay": HOUR_MS})
    retry = {"x-delayed-retry-type": "all", "x-delayed-retry-min": HOUR_MS}
    channel = fill(single, "jobs", b"job", **retry)
    channel.basic_reject(get(channel, "jobs").method.delivery_tag)
    channel.connection.close()
    single.kill()

    founder.start()
    (other,) = cluster.start(1)
    api = Api(other.http_url)
    mirror(api, ".")
    wait_for_queue(api, "orders", node="n1", messages=2, synchronised_slave_nodes=["n2"])
    wait_for_queue(api, "jobs", messages_delayed=1, synchronised_slave_nodes=["n2"])
    assert len(api.get("exchanges", "/", "later", "bindings", "source")) == 1
    founder.restart()
    wait_for_queue(api, "jobs", node="n2", messages_delayed=1)
    eventually(lambda: api.get("exchanges", "/", "later")["messages_delayed"], 1)
    ann = connect(other, credentials=pika.PlainCredentials("ann", "password"))
    assert drain_bodies(ann, "orders") == [b"1", b"2"]

    assert founder.stop() == 0
    with pytest.raises(RuntimeError, match="belongs to a node of a cluster"):
        as_single(founder)


def test_data_that_clashes_is_refused_untouched_and_joins_once_it_does_not(cluster, as_single):
    (first,) = cluster.start(1)
    fill(first, "both", b"the cluster's")
    joiner = cluster.add()
    single = as_single(joiner)
    fill(single, "both", b"the joiner's")
    fill(single, "own", b"brought along")
    single.stop()

    before = contents(joiner.data_dir)
    assert "both have queue 'both' in vhost '/'. Nothing was changed" in refusal(joiner)
    assert contents(joiner.data_dir) == before
    api = Api(first.http_url)
    wait_for_nodes(api, n1=True)
    assert [queue["name"] for queue in api.get("queues")] == ["both"]

    single.start()
    assert drain_bodies(connect(single), "both") == [b"the joiner's"]
    connect(single).queue_delete("both")
    single.stop()
    joiner.start()
    assert drain_bodies(connect(first), "own") == [b"brought along"]
    assert drain_bodies(connect(joiner), "both") == [b"the cluster's"]


def test_of_two_nodes_that_bring_the_same_queue_at_once_one_keeps_it_to_itself(cluster, as_single):
    nodes = cluster.add(), cluster.add()
    for node in nodes:
        single = as_single(node)
        fill(single, "both", str(node.data_dir))
        single.stop()
    cluster.etcd.kill()
    with ThreadPoolExecutor() as pool:
        starts = [pool.submit(node.start) for node in nodes]
        wait_until(lambda: all("waiting to join" in node.log for node in nodes), PATIENCE_S)
        cluster.etcd.start()
    (joined,) = [start.result() for start in starts if start.exception() is None]
    (refused,) = set(nodes) - {joined}
    assert "both have queue 'both'" in refused.log
    assert len(Api(joined.http_url).get("nodes")) == 1
    for broker in joined, as_single(refused):
        assert drain_bodies(connect(broker), "both") == [bytes(broker.data_dir)]


def test_a_node_with_a_wrong_secret_name_or_cluster_is_refused(cluster):
    (first,) = cluster.start(1)
    stranger = cluster.add("--cluster-secret", "some other secret")
    assert "another cluster secret" in refusal(stranger)
    assert "another node of this cluster is running as 'n1'" in refusal(cluster.add(name="n1"))
    assert "at least 8 characters" in refusal(cluster.add("--cluster-secret", "short"))
    wait_for_nodes(Api(first.http_url), n1=True)

    first.stop()
    first.options += ["--cluster-name", "other"]
    assert "belongs to another cluster" in refusal(first)
    first.options[-2:] = ["--cluster-secret", "some other secret"]
    first.start()  # with no node running, the secret can be changed
    wait_for_nodes(Api(stranger.start().http_url), n1=True, n2=True)


def test_a_wiped_node_is_a_new_one_under_its_old_name(cluster):
    keeper, wiped = cluster.start(2)
    api = Api(keeper.http_url)
    mirror(api, "^mirrored")
    fill(wiped, "alone", b"lost with the disk")
    fill(wiped, "mirrored", b"kept")
    wait_for_queue(api, "mirrored", synchronised_slave_nodes=["n1"])
    wiped.kill()
    shutil.rmtree(wiped.data_dir)
    wiped.start()

    wait_for_queue(api, "mirrored", node="n1", messages=1, synchronised_slave_nodes=["n2"])
    wait_for_queue(api, "alone", state="down")
    old_name = api.get("queues", "/", "alone")["node"]
    assert old_name.startswith("n2~")
    wait_for_nodes(api, n1=True, n2=True, **{old_name: False})
    assert api.delete("nodes", old_name).json() == {"queues": [{"vhost": "/", "name": "alone"}]}
    wait_for_nodes(api, n1=True, n2=True)


def test_definitions_are_imported_into_the_cluster_at_a_start(cluster, tmp_path):
    path = tmp_path / "definitions.json"
    path.write_text(json.dumps({"queues": [{"vhost": "/", "name": "imported", "durable": True}]}))
    first, second = cluster.start(2, "--definitions", path)
    publish(connect(first), "imported", b"hello")
    assert drain_bodies(connect(second), "imported") == [b"hello"]
    path.write_text("{")
    assert "cannot import" in refusal(cluster.add("--definitions", path))


def test_a_nodes_directory_is_checked_backed_up_and_repaired(cluster, tmp_path):
    (node,) = cluster.start(1)
    channel = fill(node, "orders", b"1", b"2")
    arguments = {"x-delayed-type": "fanout"}
    channel.exchange_declare("later", "x-delayed-message", durable=True, arguments=arguments)
    publish(channel, "", b"3", exchange="later", delivery_mode=2, headers={"x-delay": HOUR_MS})
    where = "--data-dir", node.data_dir
    assert "3 messages are intact" in run("data", "backup", *where, tmp_path / "backup")
    node.stop()
    assert "no damage found" in run("data", "check", *where)
    (node.data_dir / "format").write_text("damaged")
    assert "lost+found" not in run("data", "repair", *where)
    node.start()
    assert drain_bodies(connect(node), "orders") == [b"1", b"2"]
    assert Api(node.http_url).get("exchanges", "/", "later")["messages_delayed"] == 1


@pytest.fixture
def certificates(tmp_path):
    """A CA's file, and that of a certificate and key that it has signed."""
    authority, paths = trustme.CA(), (tmp_path / "ca.pem", tmp_path / "node.pem")
    authority.cert_pem.write_to_path(paths[0])
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(paths[1])
    return paths


@pytest.fixture
def secure_etcd(request, tmp_path, certificates):
    """The URL of an etcd that wants TLS and a client certificate."""
    require("etcd")
    (ca, cert), (port, peer_port) = certificates, reserved_ports(request, 2)
    url = f"https://127.0.0.1:{port}"
    command = ["etcd", f"--data-dir={tmp_path}/etcd", "--client-cert-auth"]
    command += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
    command += [f"--listen-peer-urls=http://127.0.0.1:{peer_port}"]
    command += [f"--cert-file={cert}", f"--key-file={cert}", f"--trusted-ca-file={ca}"]
    context = ssl.create_default_context(cafile=ca)
    context.load_cert_chain(cert)

    def is_healthy():
        with suppress(httpx.HTTPError):
            return httpx.get(f"{url}/health", verify=context, trust_env=False).is_success

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(is_healthy, PATIENCE_S)
            yield url
        finally:
            process.send_signal(signal.SIGKILL)


def test_nodes_use_tls_to_each_other_and_to_etcd(start_broker, secure_etcd, certificates):
    ca, cert = certificates
    common = ["--etcd", secure_etcd, "--etcd-ca", ca, "--etcd-cert", cert, "--cluster-port", 0]
    tls = ["--cluster-tls", "--tls-cert", cert, "--tls-ca", ca, "--tls-port", 0, "--https-port", 0]
    first, second = (start_broker(*common, *tls, "--node-name", n, env=SECRET) for n in "ab")
    bodies = [b"small", bytes(range(256)) * 20_000]
    fill(first, "orders", *bodies)
    assert drain_bodies(connect(second), "orders") == bodies

    plain = start_broker(*common, "--node-name", "c", env=SECRET)
    wait_until(lambda: "no link with the node" in plain.log, PATIENCE_S)
    eventually(lambda: Api(first.http_url).get("nodes", "a")["partitions"], ["c"])

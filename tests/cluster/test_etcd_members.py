"""An etcd whose members die or fall silent, or that is set up so that nodes can't use it."""

import base64
import shutil
import time
from contextlib import closing

import pytest
import trustme

from support.amqp import channel_error, unique_name
from support.api import Api
from support.cluster import Cluster, EtcdProcess, ThreeMemberEtcd
from support.operating import (
    PATIENCE_S,
    connect,
    eventually,
    gather,
    mirror,
    publish_until_confirmed,
    wait_for_log,
    wait_for_queue,
    wait_until_ready,
)
from support.relay import Relay
from support.waiting import wait_until


def declare_mirrored(leader, other):
    """A queue on two nodes that holds one message. The declare is repeated until it works."""
    api, queue = Api(leader.http_url), unique_name()
    body = {"durable": True}
    eventually(lambda: api.request("PUT", "queues", "/", queue, body=body).is_success, True)
    wait_for_queue(api, queue, copies_missing=0)
    publish_until_confirmed(connect(other), queue, b"before")
    return queue


def check_failover(queue, leader, other):
    api = Api(other.http_url)
    leader.kill()
    wait_for_queue(api, queue, state="running", slave_nodes=[])
    publish_until_confirmed(connect(other), queue, b"after")
    gather(other, queue, [b"before", b"after"])


def test_declares_and_failovers_outlast_any_one_member_of_three(tmp_path):
    with closing(Cluster(tmp_path, ThreeMemberEtcd(tmp_path))) as cluster:
        n1, n2 = cluster.start(2)
        mirror(Api(n1.http_url), ".")
        etcd_leader = cluster.etcd.leader()
        for member in sorted(cluster.etcd.members, key=lambda each: each is not etcd_leader):
            member.kill()
            check_failover(declare_mirrored(n1, n2), n1, n2)
            n1.start()
            member.start()


def test_a_watch_that_falls_silent_behind_a_balancer_is_replaced(tmp_path):
    with (
        closing(Cluster(tmp_path, ThreeMemberEtcd(tmp_path))) as cluster,
        closing(Relay(cluster.etcd.url)) as balancer,
    ):
        cluster.etcd.url = balancer.url
        n1, n2 = cluster.start(2)
        mirror(Api(n1.http_url), ".")
        log_length = len(n2.log)
        balancer.silence_watches()
        queue = declare_mirrored(n1, n2)
        wait_for_log(n2, "watch", since=log_length)
        balancer.silence_watches()
        check_failover(queue, n1, n2)


def test_a_restarting_node_moves_on_from_a_silent_first_endpoint(tmp_path):
    with (
        closing(Cluster(tmp_path)) as cluster,
        closing(Relay(cluster.etcd.url)) as silent,
        closing(Relay(cluster.etcd.url)) as second,
    ):
        [node] = cluster.start(1)  # a member begins with a larger request than a new node does
        node.stop()
        silent.answer = b""
        node.options += ["--etcd", f"{silent.url},{second.url}"]
        node.launch()
        wait_until(lambda: silent.requests, PATIENCE_S)
        began_s = time.monotonic()
        wait_until(lambda: second.requests)  # not the long patience, which would hide a stall
        wait_until_ready(node)
        print(f"ready {time.monotonic() - began_s:.1f} s after asking the silent endpoint")


def test_a_full_etcd_is_named_in_the_log_and_to_the_client(tmp_path):
    etcd = EtcdProcess(tmp_path, "--quota-backend-bytes=1000000")
    with closing(Cluster(tmp_path, etcd)) as cluster:
        [node] = cluster.start(1)
        key, value = (base64.b64encode(each).decode() for each in (b"/other", bytes(100_000)))
        wait_until(lambda: "space exceeded" in str(etcd.call("kv/put", key=key, value=value)))
        with channel_error(506, "etcd is full"):
            connect(node).queue_declare("orders", durable=True)
        wait_for_log(node, "etcd is full")


def test_an_etcd_without_its_json_gateway_is_named(tmp_path):
    etcd = EtcdProcess(tmp_path, "--enable-grpc-gateway=false")
    with closing(Cluster(tmp_path, etcd)) as cluster:
        node = cluster.add()
        node.launch()
        wait_for_log(node, "JSON gateway")


@pytest.mark.parametrize("ours", ["missing", "untrusted"])
def test_a_refused_client_certificate_is_named(tmp_path, ours):
    ca, cert, untrusted = (tmp_path / f"{name}.pem" for name in ("ca", "etcd", "untrusted"))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca)
    for issuer, path in (authority, cert), (trustme.CA(), untrusted):
        issuer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    etcd = EtcdProcess(tmp_path, "--client-cert-auth", tls=(ca, cert))
    with closing(Cluster(tmp_path, etcd)) as cluster:
        options = [] if ours == "missing" else ["--etcd-cert", untrusted]
        node = cluster.add("--etcd-ca", ca, *options)
        node.launch()
        wait_for_log(node, "certificate")


def granted_leases_s(etcd):
    leases = etcd.call("lease/leases")["leases"]
    return {int(etcd.call("lease/timetolive", **lease)["grantedTTL"]) for lease in leases}


def test_the_length_of_the_lease_is_a_setting(tmp_path):
    with closing(Cluster(tmp_path)) as cluster:
        cluster.start(1, "--cluster-lease", 7)
        assert granted_leases_s(cluster.etcd) == {7}


def test_a_replacement_waits_out_a_lease_that_is_longer_than_was_asked_for(tmp_path):
    etcd = EtcdProcess(tmp_path, "--election-timeout=8000", "--heartbeat-interval=100")
    with closing(Cluster(tmp_path, etcd)) as cluster:
        [node] = cluster.start(1)
        assert granted_leases_s(etcd) == {12}  # etcd's least is one and a half election timeouts
        node.kill()
        shutil.rmtree(node.data_dir)
        node.start()
        assert connect(node).queue_declare("orders").method.queue == "orders"
